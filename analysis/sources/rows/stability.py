"""The runs that collapsed or diverged. They are not fitted, and they count against their variant."""

import math

import pandas as pd

from analysis.sources.rows.values import is_finished
from analysis.sources.run_table import Runs
from attnres_jax.records.fairness import SHARED_BY_ALL
from attnres_jax.records.files import Record
from attnres_jax.records.status import Status, has_collapsed

_SCALE = ("params", "tokens", "flops", "step")
# A table does not give the vocabulary size. No vocabulary in use is smaller than that of bytes.
_LEAST_UNIFORM_LOSS = math.log(256)


class Instability(Record):
    """How many of one variant's runs collapsed or diverged."""

    collapsed: int
    diverged: int

    runs: int
    """Its runs that ended in any of these ways or finished."""

    sizes: list[str]
    """The sizes at which that happened."""


def with_collapses(source: Runs, frame: pd.DataFrame) -> pd.DataFrame:
    """Marks the finished rows that lie at the uniform loss, where a run that is no larger has learned.

    A run's own curve cannot show a collapse before its first logged step, and a table has no curves.
    """
    finished = frame[is_finished(frame)]
    data = [finished[field] for field in SHARED_BY_ALL if field in finished]
    on_same_data = [runs for _, runs in finished.groupby(data, dropna=False)] if data else [finished]
    collapsed = [label for runs in on_same_data for label in _collapsed_among(runs)]
    # One number with no seed beside it may be mistyped. It is left to be named as an outlier.
    if len(collapsed) == 1 and not source.is_ours and not frame.seed[collapsed[0]]:
        return frame
    return frame.assign(status=frame.status.mask(frame.index.isin(collapsed), Status.COLLAPSED.value))


def find_instability(frame: pd.DataFrame) -> dict[str, Instability]:
    """Returns an entry for each variant of which a run collapsed or diverged."""
    found = {}
    for variant, rows in frame.groupby("variant", sort=False):
        collapsed = rows.status.str.startswith(Status.COLLAPSED)
        diverged = rows.status.str.startswith((Status.DIVERGED, "nan")) | (rows.loss == math.inf)
        unstable = collapsed | diverged
        if unstable.any():
            found[variant] = Instability(
                collapsed=rows.run[collapsed].nunique(),
                diverged=rows.run[diverged].nunique(),
                runs=rows.run[unstable | is_finished(rows)].nunique(),
                sizes=rows.cell[unstable].unique().tolist(),
            )
    return found


def _collapsed_among(runs: pd.DataFrame) -> list[int]:
    scale = runs[[column for column in _SCALE if column in runs]].dropna(axis="columns")
    last_rows = runs.sort_values(list(scale), kind="stable").drop_duplicates("run", keep="last")
    least_loss = runs.loss.min()
    collapsed = []
    for label, loss in last_rows.loss.items():
        if not _is_uniform(loss, least_loss):  # Most rows need no search for their peers.
            continue
        is_peer = runs.cell == runs.cell[label]
        if not scale.empty:
            is_peer |= (scale <= scale.loc[label]).all(axis="columns")
        if _is_uniform(loss, runs.loss[is_peer].min()):
            collapsed.append(label)
    return collapsed


def _is_uniform(loss: float, reached: float) -> bool:
    """With any larger vocabulary, a model that has learned is taken to have halved the uniform loss."""
    return has_collapsed(loss, reached, uniform=max(_LEAST_UNIFORM_LOSS, 2 * reached))
