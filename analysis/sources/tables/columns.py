"""Assigning a table's columns to roles: what the user said comes first, then the headers, then the values."""

import dataclasses
import math
import re
import statistics
from collections.abc import Mapping, Sequence

from analysis.sources import names
from analysis.sources.tables import hyperparameters, numbers, roles, sanity_checks
from analysis.sources.tables.raw_table import RawTable
from analysis.sources.tables.table_options import SETTING, TableOptions
from attnres_jax.base.errors import UserError

# A wrong guess at one of these would change the result, so a tie is refused.
_DECISIVE = ("variant", "seed", *roles.SCALE)
_WIDEST_MODEL = 1e5
_FEWEST_PARAMS = 1000
_SIZES_OF_A_VARIANT = 3
# The variants of a wide table lie within this factor of the baseline.
_LOSS_SPREAD = 2
_PERPLEXITY_SPREAD = 10
_NAME_OF_A_LOSS = re.compile("loss|ppl|perplexity|nll|bpb", re.IGNORECASE)
_SAMPLED_ROWS = 1000
_LONGEST_WITH_A_NOTE = 1000
_TRAILING_NOTE = re.compile(r"(?<=\S) ?[(\[].*[)\]]$")


@dataclasses.dataclass
class ColumnRoles:
    """What each column of a table is for."""

    headers: dict[str, str]
    """The header of each role but the loss."""

    losses: dict[str | None, str]
    """The header of each variant's loss in a wide table. A long table has its one header under None."""

    settings: list[str]
    """The headers of hyperparameters that have no role."""

    possible_settings: list[str]
    """The headers of other columns whose values look like those of a setting."""


def assign_roles(table: RawTable, options: TableOptions) -> ColumnRoles:
    """Gives the columns their roles, and the table a warning for each doubtful choice."""
    chosen = options.headers_in(table)
    headers = {role: found[0] for role, found in chosen.items() if found and role not in ("loss", SETTING)}
    # The tokens may serve as the step, and the variant as the run, without giving up their own roles.
    taken = {header for role, found in chosen.items() if role not in roles.PROGRESS for header in found}
    free = [header for header in table.headers if header not in taken and _could_have_role(table, header)]

    _guess_roles(table, headers, [role for role in roles.ROLES if role not in chosen and role != "loss"], free)
    free = [header for header in free if header not in headers.values()]

    is_long = "variant" in headers
    loss_headers = chosen.get("loss") or _find_losses(table, free, is_long, options.perplexity)
    losses: dict[str | None, str] = {None: loss_headers[0]}
    if len(loss_headers) > 1:
        if is_long:
            raise _tie(table, "loss", loss_headers)
        losses = dict(zip(names.variant_names(_own_parts(loss_headers)), loss_headers, strict=True))

    # `--column setting=none` switches the search for settings off.
    others = [] if chosen.get(SETTING) == [] else [header for header in free if header not in loss_headers]
    settings = [*chosen.get(SETTING, []), *filter(hyperparameters.is_hyperparameter, others)]
    unknown = [header for header in others if header not in settings]
    possible = [header for header in unknown if hyperparameters.could_be_setting(table, header, headers, settings)]
    return ColumnRoles(headers, losses, settings, possible)


def _could_have_role(table: RawTable, header: str) -> bool:
    if names.fold(header) == "d":
        # It is the tokens in some tables and the width in others.
        return max(_sample(table, header, "tokens"), default=0) > _WIDEST_MODEL
    return any(cell != "" for cell in table[header])


def _guess_roles(table: RawTable, headers: dict[str, str], open_roles: Sequence[str], free: Sequence[str]) -> None:
    """Adds to `headers` those of `open_roles` for which there is a free column."""
    for role in open_roles:
        if role in roles.PROGRESS:
            continue
        found = _without_copies(table, roles.candidates(free, role))
        if len(found) == 1:
            headers[role] = found[0]
        elif found and role in _DECISIVE:
            raise _tie(table, role, found)
        elif found:
            table.warnings.append(f"Ignored {role}, which could be {names.listing(found)}. Choose with --column.")

    sizes = _sample(table, headers["size"], "params") if "size" in headers else []
    if "params" in open_roles and "params" not in headers and min(sizes, default=0) >= _FEWEST_PARAMS:
        headers["params"] = headers.pop("size")

    def unused() -> list[str]:
        return [header for header in free if header not in headers.values()]

    def take_first(role: str, found: Sequence[str]) -> None:
        if found and role in open_roles:
            headers.setdefault(role, found[0])

    take_first("variant", _columns_of_variants(table, headers, unused()))
    take_first("step", roles.candidates(unused(), "step"))
    take_first("run", roles.candidates(unused(), "run"))
    if "step" in headers:
        take_first("run", roles.candidates(unused(), "run beside a step"))


def _columns_of_variants(table: RawTable, headers: Mapping[str, str], free: Sequence[str]) -> list[str]:
    """Returns the columns such as `model` that hold variants, and not the names of runs or of sizes."""
    scales = [headers[role] for role in ("size", "params", "flops", "tokens") if role in headers]
    size_of_row = table[scales[0]] if scales else [""] * len(table.cells)
    found = []
    for header in free:
        sizes_by_name: dict[str, set[object]] = {}
        for name, size in zip(table[header], size_of_row, strict=True):
            sizes_by_name.setdefault(names.fold(name), set()).add(size)
        has_baseline = any(names.variant_name(name) in ("prenorm", "baseline") for name in sizes_by_name)
        if len(sizes_by_name) < 2 or not (has_baseline or roles.looks_like(header, "variant or name")):
            continue
        usual_sizes = statistics.median(len(sizes) for sizes in sizes_by_name.values())
        # A run's name stands at many token counts too, and a variant may have just one or two sizes.
        # Then only a baseline among the names shows what they are.
        at_every_size = has_baseline and usual_sizes == len(set(size_of_row))
        at_many_sizes = usual_sizes >= _SIZES_OF_A_VARIANT and (has_baseline or scales != [headers.get("tokens")])
        if at_many_sizes or at_every_size:
            found.append(header)
    return found


def _find_losses(table: RawTable, free: Sequence[str], is_long: bool, perplexity: bool) -> list[str]:
    """Returns one header for a long table, which names its variants in a column, or one for each variant."""
    perplexities = roles.candidates(free, "perplexity")
    role = "perplexity" if perplexity and perplexities else "loss"
    alike = [header for header in free if roles.looks_like(header, role)]
    if not is_long and len(alike) > 1 and any(map(names.is_known_variant, _own_parts(alike))):
        return alike

    best = _without_copies(table, roles.candidates(free, role))
    if len(best) > 1:
        raise _tie(table, "loss", best)
    # `L` is the loss in some tables and the number of layers in others.
    if best and (names.fold(best[0]) != "l" or _could_be_losses(table, best[0])):
        others = [header for header in alike if table[header] != table[best[0]]]
        if others:
            table.warnings.append(f"Took the loss from '{best[0]}', not from {names.listing(others, 4)}.")
        elif any(word.startswith("train") for word in names.words(best[0])):
            table.warnings.append(f"'{best[0]}' looks like a training loss, not a validation loss.")
        return best
    if perplexities:
        return perplexities[:1]  # It is refused later, for want of --perplexity.

    sanity_checks.check_layout(table, free)
    wide = [] if is_long else _columns_at_one_level(table, free, _PERPLEXITY_SPREAD if perplexity else _LOSS_SPREAD)
    if len(wide) < 2:
        raise UserError(
            f"{table.path} has no column for the loss. Name it with --column loss=HEADER, once per variant "
            f"in a wide table. The columns are: {names.listing(table.headers, 30)}. {' '.join(table.warnings)}".strip()
        )
    return wide


def _own_parts(headers: Sequence[str]) -> list[str]:
    """Names a wide table's variants by what their headers do not share: `loss_a` and `loss_b` give `a` and `b`."""
    if not all(_NAME_OF_A_LOSS.search(header) for header in headers):
        return list(headers)
    pieces = [re.findall(r"[^\W_]+|[\W_]+", header) for header in headers]
    folded = [list(map(str.casefold, of_header)) for of_header in pieces]
    start = _shared_start(folded)
    end = _shared_start([of_header[start:][::-1] for of_header in folded])
    stems = ["".join(of_header[start : len(of_header) - end]).strip(" _-/.:()") for of_header in pieces]
    are_usable = all(stems) and len(set(stems)) == len(stems)
    return stems if are_usable else list(headers)


def _shared_start(sequences: Sequence[Sequence[str]]) -> int:
    """Counts the items at the start in which all the sequences agree."""
    agrees = [len(set(items)) == 1 for items in zip(*sequences, strict=False)]
    return [*agrees, False].index(False)


def _columns_at_one_level(table: RawTable, free: Sequence[str], spread: float) -> list[str]:
    """Returns the columns whose values lie near the baseline's. If no header names a baseline, all must lie near."""
    numeric = [header for header in free if _could_be_losses(table, header)]
    if not numeric:
        return []
    levels = {header: statistics.median(_sample(table, header, "loss")) for header in numeric}
    baselines = [header for header in numeric if names.variant_name(header) in names.BASELINES]
    reference = levels[baselines[0]] if baselines else min(levels.values())
    near = [header for header in numeric if 1 / spread < levels[header] / reference < spread]
    if not baselines and near != numeric:
        return []
    # A scheme that diverged everywhere is still a variant.
    return [header for header in free if header in near or names.variant_name(header) in names.SCHEMES]


def _could_be_losses(table: RawTable, header: str) -> bool:
    values = _sample(table, header, "loss")
    return len(values) > 0 and min(values) > 0 and not all(value.is_integer() for value in values)


def _sample(table: RawTable, header: str, role: str) -> list[float]:
    """Returns the finite numbers at the top of a column, read as `role`, or nothing if it is mostly text."""
    _, unit = roles.split_unit(header, role)
    cells = [cell for cell in table[header][:_SAMPLED_ROWS] if cell != ""]
    values = []
    for cell in cells:
        # A note in words does not hide what the column is. Reading the column then names the cell.
        bare = _TRAILING_NOTE.sub("", cell[:_LONGEST_WITH_A_NOTE]) if isinstance(cell, str) else cell
        try:
            values.append(numbers.parse(bare, role, ".", unit, small=role == "loss"))
        except ValueError:
            continue
    if 2 * len(values) <= len(cells):
        return []
    return [value for value in values if math.isfinite(value)]


def _without_copies(table: RawTable, headers: Sequence[str]) -> list[str]:
    """Keeps the first of any columns that have the same content, since choosing among them changes nothing."""
    first_with_content: dict[tuple[object, ...], str] = {}
    for header in headers:
        first_with_content.setdefault(tuple(table[header]), header)
    return list(first_with_content.values())


def _tie(table: RawTable, role: str, headers: Sequence[str]) -> UserError:
    return UserError(
        f"{table.path}: {role} could be any of the columns {names.listing(map(repr, headers))}. "
        f"Choose with --column '{role}={headers[0]}'."
    )
