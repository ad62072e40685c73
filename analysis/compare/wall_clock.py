"""Whether two variants' seconds can be compared. `attnres_jax/training/stopwatch.py` records what this rests on."""

import enum
import math

import numpy as np
import pandas as pd

from analysis.sources.study_records import SHARE_SEPARATOR
from attnres_jax.records.run import LEAST_TIMED_STEPS, UNOPTIMISED

# Load slows a model and the reference program by different factors, so only a small difference can be divided out.
MOST_LOAD = 1.1
_CONDITIONS = ["shares", "setup"]


class Untimed(enum.Enum):
    """Why there is no comparison in time."""

    NO_SECONDS = enum.auto()
    NOT_RECORDED = enum.auto()
    UNOPTIMISED = enum.auto()
    TOO_SHORT = enum.auto()
    OTHER_SETUP = enum.auto()
    OTHER_LOAD = enum.auto()


def why_untimed(baseline: pd.DataFrame, variant: pd.DataFrame) -> Untimed | None:
    """Returns None only if the runs of each size were timed alike, and for long enough."""
    runs = pd.concat([baseline, variant]).reindex(columns=["cell", "seconds", "steps", "pace", *_CONDITIONS])
    if baseline.empty or variant.empty or runs.seconds.isna().all():
        return Untimed.NO_SECONDS
    if runs[_CONDITIONS].replace("", None).isna().any(axis=None):
        return Untimed.NOT_RECORDED
    setups = runs[_CONDITIONS].astype(str)
    if setups.setup.str.contains(UNOPTIMISED).any():
        return Untimed.UNOPTIMISED
    if (pd.to_numeric(runs.steps, errors="coerce") < LEAST_TIMED_STEPS).any():
        return Untimed.TOO_SHORT
    groups = _timed_alike(baseline, variant)
    changed_in_a_run = setups.map(lambda cell: SHARE_SEPARATOR in cell).any(axis=None)
    if changed_in_a_run or (setups.groupby(groups).nunique() > 1).any(axis=None):
        return Untimed.OTHER_SETUP
    slowness = _log_slowness(runs)
    if slowness.isna().any() or not (runs.seconds > 0).all():
        return Untimed.NOT_RECORDED
    # A mean over all runs would hide one run or one size under heavy load.
    by_size = slowness[variant.index].groupby(groups).mean() - slowness[baseline.index].groupby(groups).mean()
    return Untimed.OTHER_LOAD if max(slowness.abs().max(), by_size.abs().max()) > math.log(MOST_LOAD) else None


def at_equal_load(baseline: pd.DataFrame, variant: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns runs that `why_untimed` accepts, with the seconds that they would have taken under the usual load."""
    runs = pd.concat([baseline, variant])
    seconds = runs.seconds / np.exp(_log_slowness(runs))
    return baseline.assign(seconds=seconds), variant.assign(seconds=seconds)


def _timed_alike(baseline: pd.DataFrame, variant: pd.DataFrame) -> pd.Series:
    """Labels the runs that must be alike. A size may have its own share of the machine, if both variants have it."""
    cells = pd.concat([baseline.cell, variant.cell])
    return cells if set(baseline.cell) == set(variant.cell) else pd.Series("", cells.index)


def _log_slowness(runs: pd.DataFrame) -> pd.Series:
    """Sets each run's pace against the median of all runs with its conditions, whatever their size."""
    pace = pd.to_numeric(runs.pace, errors="coerce")
    log_pace = np.log(pace.where(pace > 0))
    return log_pace - log_pace.groupby([runs[column] for column in _CONDITIONS]).transform("median")
