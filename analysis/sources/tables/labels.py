"""The columns that hold text: names, seeds and statuses."""

import math
import re
from collections.abc import Sequence

from analysis.sources import names
from analysis.sources.tables import numbers
from analysis.sources.tables.raw_table import Cell, as_text
from attnres_jax.records.status import Status

_FINISHED = re.compile(
    r"(finished|completed?|done|success(ful)?|succeeded|ok|passed|converged|true|yes|[\u2713\u2714\u2705]\ufe0f?)[.!]?$"
)
# Only the start of these must match, as Slurm writes `CANCELLED by 1000`.
_UNFINISHED = re.compile(
    r"diverged|fail|crash|kill|running|pending|queued|preempt|missing|interrupt|time[ _-]?d?[ _-]?out|cancel|error"
    r"|abort|stopped|oom|out[ _]of[ _]memory|node[ _]fail|nan|no loss|incomplete|unfinished"
)


def read_labels(cells: Sequence[Cell], role: str, as_written: bool) -> list[str]:
    """Returns a column of names, in which what is meant to be the same is spelled the same.

    Spellings that differ only in letter case become the first of them, unless `as_written`. A program that wrote
    both `gate` and `Gate` meant two things.
    """
    if role in ("seed", "warmup"):
        return [_number_or_word(cell, role) for cell in cells]
    texts = [as_text(cell) for cell in cells]
    if as_written:
        return texts
    if role == "variant":
        texts = [names.variant_name(text.rstrip(".,;") or text) for text in texts]
    # pandas writes a missing name as nan.
    return names.unify_spellings(["" if text == "nan" else text for text in texts])


def read_statuses(cells: Sequence[Cell], header: str, warnings: list[str]) -> list[str]:
    """Returns `Status.FINISHED` for each word that means it, and any other word as the table has it."""
    written = [names.fold(as_text(cell)) for cell in cells]
    statuses = [Status.FINISHED.value if _FINISHED.match(word) else word for word in written]
    # A column that only ever notes trouble is blank where there was none.
    blank = "blank" if Status.FINISHED in statuses else Status.FINISHED.value
    statuses = [status or blank for status in statuses]

    unknown = [word for word in dict.fromkeys(statuses) if word != Status.FINISHED and not _UNFINISHED.match(word)]
    if unknown:
        warnings.append(
            f"The column '{header}' has the unknown status {names.listing(map(repr, unknown))}, which does not count "
            "as finished. To fit such rows, give --column status=none and choose the rows with --where."
        )
    return statuses


def read_steps(cells: Sequence[Cell], mark: numbers.Mark | None) -> list[float]:
    """Returns the number in each of `500`, `10k` or `checkpoint-500`, and NaN where there is none."""
    steps = []
    for cell in cells:
        step = numbers.parse_or_nan(cell, "step", mark or ".")
        digits = re.findall(r"\d+", as_text(cell))
        steps.append(float(digits[-1]) if math.isnan(step) and digits else step)
    return steps


def _number_or_word(cell: Cell, role: str) -> str:
    try:
        value = numbers.parse(cell, role, ".")
    except ValueError:
        return names.fold(cell)
    return "" if math.isnan(value) else as_text(value)
