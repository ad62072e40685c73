"""Refusing to compare runs that differ in their data or in how long they trained."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import pandas as pd

from analysis.sources.differences import known_values
from analysis.sources.names import listing
from analysis.sources.rows.cells import SAME_BUDGET
from analysis.sources.run_table import Runs
from attnres_jax.base.errors import UserError
from attnres_jax.records.fairness import SHARED_BY_ALL, SHARED_BY_SIZE, Mismatch


class _Mismatch(NamedTuple):
    field: str
    runs: str
    values: pd.Series

    def __str__(self) -> str:
        shown = known_values(self.values)
        return f"{self.runs} differ in {self.field} ({listing(shown, 4)})"


def check_fairness(source: Runs, frame: pd.DataFrame, allowed: Collection[str], warnings: list[str]) -> list[str]:
    """Returns the fields in which the runs differ, and raises a `UserError` if one of them is not `allowed`."""
    mismatches = list(_mismatches(source, frame))
    for mismatch in mismatches:
        if mismatch.field not in allowed:
            raise UserError(
                f"{source.source}: {mismatch}, so their losses are not comparable. "
                f"Select runs with --where, or compare them anyway with --allow-mismatch {mismatch.field}."
            )
        warnings.append(f"Compared on request although {mismatch}.")
    return [mismatch.field for mismatch in mismatches]


def _mismatches(source: Runs, frame: pd.DataFrame) -> Iterator[_Mismatch]:
    # Tokens that merely follow from C = 6ND differ whenever a scheme costs more, so only given fields count.
    field: Mismatch
    for field in SHARED_BY_ALL:
        if field in source.frame and _differ(_known(frame, field)[field]):
            yield _Mismatch(field, "the runs", _known(frame, field)[field])
    if frame.variant.nunique() < 2:
        return
    for field in SHARED_BY_SIZE:
        if field not in source.frame:
            continue
        for cell, runs in _known(frame, field).groupby("cell", sort=False):
            if _differ(runs[field]) and not (field == "warmup" and _warm_up_for_equal_steps(runs)):
                yield _Mismatch(field, f"the runs of size {cell}", runs[field])
                break


def _warm_up_for_equal_steps(runs: pd.DataFrame) -> bool:
    """Runs with other batches take other numbers of steps, of which the same warm-up is another share."""
    return "warmup_steps" in runs and runs.warmup_steps.notna().all() and runs.warmup_steps.nunique() == 1


def _known(frame: pd.DataFrame, field: str) -> pd.DataFrame:
    return frame[frame[field].notna() & ~frame[field].isin([""])]


def _differ(values: pd.Series) -> bool:
    if values.name == "tokens":
        return bool(values.max() > values.min() * (1 + SAME_BUDGET))
    return values.nunique() > 1
