"""Finding the loss: one column in a long table, or a column for each variant in a wide one."""

import re
import statistics
from collections.abc import Sequence

from analysis.sources import names
from analysis.sources.tables import roles
from analysis.sources.tables.raw_table import Sheet
from analysis.sources.tables.samples import sample, tie, without_copies
from attnres_jax.base.errors import UserError

# The arms of a wide table lie within this factor of the baseline.
_LOSS_SPREAD = 2
_PERPLEXITY_SPREAD = 10
_NAME_OF_A_LOSS = re.compile("loss|ppl|perplexity|nll|bpb", re.IGNORECASE)


def find_losses(sheet: Sheet, free: Sequence[str], is_long: bool, perplexity: bool, warnings: list[str]) -> list[str]:
    """Returns the headers of the losses.

    Args:
        sheet: The table.
        free: The headers that have no role yet.
        is_long: Whether a column names the variants, so that there is just one loss.
        perplexity: Whether the user has said that the table holds perplexities.
        warnings: Gains a sentence if the choice was not the only possible one.
    """
    perplexities = roles.candidates(free, "perplexity")
    role = "perplexity" if perplexity and perplexities else "loss"
    alike = [header for header in free if roles.looks_like(header, role)]
    if not is_long and len(alike) > 1 and any(map(names.is_known_variant, variant_names(alike))):
        return alike

    best = without_copies(sheet, roles.candidates(free, role))
    if len(best) > 1:
        raise tie(sheet, "loss", best)
    # `L` is the loss in some tables and the number of layers in others.
    if best and (names.fold(best[0]) != "l" or _could_be_losses(sheet, best[0])):
        _warn_of_doubts(sheet, best[0], alike, warnings)
        return best
    if perplexities:
        raise UserError(f"{sheet.path} has no loss, but '{perplexities[0]}' looks like a perplexity. Add --perplexity.")

    arms = [] if is_long else _columns_at_one_level(sheet, free, _PERPLEXITY_SPREAD if perplexity else _LOSS_SPREAD)
    if len(arms) < 2:
        raise UserError(
            f"{sheet.path} has no column for the loss. Name it with --column loss=HEADER, once per variant "
            f"in a wide table. The columns are: {sheet.describe_headers()}."
        )
    return arms


def variant_names(headers: Sequence[str]) -> list[str]:
    """Names the arms of a wide table by what their headers do not share: `loss_a` and `loss_b` give `a` and `b`."""
    if not all(_NAME_OF_A_LOSS.search(header) for header in headers):
        return list(headers)
    pieces = [re.findall(r"[^\W_]+|[\W_]+", header) for header in headers]
    folded = [list(map(str.casefold, of_header)) for of_header in pieces]
    shared_start = _shared_start(folded)
    shared_end = _shared_start([of_header[shared_start:][::-1] for of_header in folded])
    stems = []
    for of_header in pieces:
        own_pieces = of_header[shared_start : len(of_header) - shared_end]
        stems.append("".join(own_pieces).strip(" _-/.:()"))
    are_usable = all(stems) and len(set(stems)) == len(stems)
    return stems if are_usable else list(headers)


def _shared_start(sequences: Sequence[Sequence[str]]) -> int:
    """Counts the items at the start in which all the sequences agree."""
    for position, items in enumerate(zip(*sequences, strict=False)):
        if len(set(items)) > 1:
            return position
    return min(len(sequence) for sequence in sequences)


def _warn_of_doubts(sheet: Sheet, chosen: str, alike: Sequence[str], warnings: list[str]) -> None:
    others = [header for header in alike if sheet.columns[header] != sheet.columns[chosen]]
    if others:
        warnings.append(f"Took the loss from '{chosen}', not from {names.listing(others, 4)}.")
    elif any(word.startswith("train") for word in names.words(chosen)):
        warnings.append(f"'{chosen}' looks like a training loss, not a validation loss.")


def _could_be_losses(sheet: Sheet, header: str) -> bool:
    values = sample(sheet, header, "loss")
    return len(values) > 0 and min(values) > 0 and not all(value.is_integer() for value in values)


def _columns_at_one_level(sheet: Sheet, free: Sequence[str], spread: float) -> list[str]:
    """Returns the columns whose values lie near the baseline's. If no header names a baseline, all must lie near."""
    numeric = [header for header in free if _could_be_losses(sheet, header)]
    if not numeric:
        return []
    levels = {header: statistics.median(sample(sheet, header, "loss")) for header in numeric}
    baselines = [header for header in numeric if names.variant_name(header) in names.BASELINES]
    reference = levels[baselines[0]] if baselines else min(levels.values())
    near = [header for header in numeric if 1 / spread < levels[header] / reference < spread]
    if not baselines and near != numeric:
        return []
    # A scheme that diverged everywhere is still an arm.
    return [header for header in free if header in near or names.variant_name(header) in names.SCHEMES]
