"""Tables that would be misread. Each is refused with its cause, and with the option or the line that mends it."""

import math
import re
from collections.abc import Mapping, Sequence

import pandas as pd

from analysis.sources import names
from analysis.sources.tables import numbers, roles
from analysis.sources.tables.raw_table import RawTable, as_text
from attnres_jax.base.errors import UserError

# Guessing among 400,000 tokens costs less than this many nats.
_MOST_NATS = 13
# The base-2 logarithm of any count of FLOPs lies below this, and a ladder's logarithms lie within this factor.
_LARGEST_LOGARITHM = 100
_SPREAD_OF_LOGARITHMS = 2
_SIZES_OF_A_LADDER = 3
# A bare `log` is not among these, as it names no base and the "log loss" is the cross entropy itself.
_BASES = {"log10": 10.0, "log2": 2.0, "ln": math.e}
# A column rises with scale if their ranks correlate by more than this, over scales at least that factor apart.
_RISING = 0.8
_LEAST_RANGE = 1.5
_IF_IT_IS_A_LOSS = "If it is a loss all the same, give --unit loss=nats."


def check_layout(table: RawTable, headers: Sequence[str]) -> None:
    """Refuses the layouts in which none of the `headers` is that of the loss because a row holds several runs."""
    sizes = [header for header in headers if re.match(r"\d", header) and numbers.parse_or_nan(header, "flops") >= 1000]
    if len(sizes) > 1:
        others = [header for header in table.headers if header not in sizes]
        raise _with_mend(
            table,
            f"has a column for each size ({names.listing(sizes, 3)}), and must have a row for each run.",
            f"t = t.melt({others!r}, var_name='size', value_name='loss')",
        )
    for header in headers:
        first = as_text(table[header][0])
        if first.startswith("[{") and "loss" in first.casefold():
            raise _with_mend(
                table,
                f"has a list of losses for each run, under '{header}', and must have one, such as the last.",
                f"import json; last = [json.loads(one)[-1] for one in t.pop({header!r})]; "
                "t = t.assign(**pd.json_normalize(last))",
            )


def check_logarithms(table: RawTable, frame: pd.DataFrame, headers: Mapping[str, str]) -> None:
    """Refuses the logarithm of a count or of the loss. `headers` are those of the roles without a given unit."""
    bases = {}
    for role in (*roles.SCALE, "loss"):
        if role not in headers or not frame[role].max() < _LARGEST_LOGARITHM:
            continue
        values = frame[role]
        words = names.words(headers[role])
        named = [_BASES[word] for word in words if word in _BASES]
        is_narrow = values.nunique() >= _SIZES_OF_A_LADDER and values.max() < _SPREAD_OF_LOGARITHMS * values.min()
        if named or (role != "loss" and (is_narrow or "log" in words)):
            bases[role] = named[0] if named else 10.0
    if bases:
        raise _with_mend(
            table,
            f"seems to hold logarithms under {names.listing(repr(headers[role]) for role in bases)}. If they are plain "
            f"values, give their unit with --unit {next(iter(bases))}=UNIT. If they are not, check the base below.",
            "; ".join(f"t[{role!r}] = {base} ** t.pop({headers[role]!r})" for role, base in bases.items()),
        )


def check_is_a_loss(table: RawTable, frame: pd.DataFrame, headers: Sequence[str]) -> None:
    """Refuses perplexities and scores in the place of the loss. `frame` has the runs, read from those `headers`."""
    columns = names.listing(map(repr, headers), 3)

    def all_look_like(role: str) -> bool:
        return all(roles.looks_like(header, role) for header in headers)

    if not all_look_like("loss"):
        if all_look_like("perplexity"):
            raise UserError(f"{table.path} has no loss, but {columns} looks like a perplexity. Add --perplexity.")
        if all_look_like("score") or _rises_with_scale(frame):
            raise UserError(
                f"{table.path} seems to hold a score under {columns}, of which more is better. If so, add "
                f"--higher-is-better. {_IF_IT_IS_A_LOSS}"
            )
    if frame.loss.median() > _MOST_NATS:
        raise UserError(
            f"{table.path}: the values under {columns} lie around {frame.loss.median():.3g}, which is too high for a "
            f"loss in nats. If they are perplexities, add --perplexity. {_IF_IT_IS_A_LOSS}"
        )


def check_is_a_score(table: RawTable, frame: pd.DataFrame, headers: Sequence[str]) -> None:
    """Refuses a loss in the place of a score of which more is better, as every verdict would be reversed."""
    falls = _rises_with_scale(frame.assign(loss=-frame.loss))
    for header in headers:
        is_named_so = roles.looks_like(header, "loss") or roles.looks_like(header, "perplexity")
        if (falls or is_named_so) and not roles.looks_like(header, "score"):
            raise UserError(
                f"--higher-is-better: '{header}' of {table.path} looks like a loss, of which less is better. Name the "
                "score with --column loss=HEADER. If it is a score all the same, give --unit loss=1."
            )


def _rises_with_scale(frame: pd.DataFrame) -> bool:
    scale = next((role for role in ("flops", "params", "tokens", "step") if role in frame), None)
    if scale is None:
        return False
    by_scale = frame.groupby(scale).loss.mean().dropna().reset_index()
    # Variants of one size differ a little in their counts, which shows no trend.
    if by_scale.loss.nunique() < 2 or by_scale[scale].max() < _LEAST_RANGE * by_scale[scale].min():
        return False
    return bool(by_scale.corr("spearman").loss[scale] > _RISING)


def _with_mend(table: RawTable, cause: str, mend: str) -> UserError:
    """Returns a refusal that ends with a line of Python. `mend` is the part of it that changes the frame `t`."""
    mended = table.path.with_name(f"{table.path.stem}_mended.csv")
    return UserError(
        f"{table.path} {cause} This line of Python writes {mended.name}:\n"
        f"import analysis, pandas as pd; t = analysis.read_table({str(table.path)!r}); {mend}; "
        f"t.to_csv({str(mended)!r}, index=False)"
    )
