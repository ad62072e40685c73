"""Which rows can be fitted, and filling in whichever of parameters, tokens and FLOPs a table lacks.

Runs that collapsed or diverged are not fitted, and count against their variant.
"""

import math

import numpy as np
import pandas as pd

from analysis.sources.run_table import Runs
from analysis.sources.scores import with_main_loss
from analysis.sources.tables.raw_table import MAX_VARIANTS
from analysis.sources.tables.roles import SCALE
from attnres_jax.base.errors import UserError
from attnres_jax.records.files import Record
from attnres_jax.records.status import Status, has_collapsed
from attnres_jax.records.study import SHARED_BY_ALL

NOT_A_VARIANT = "A column of run names is not a variant."
SIX_ND = "6ND"
# The 6 of C = 6ND.
_FLOPS_PER_PARAM_AND_TOKEN = 6.0
# Attention scores and the head can cost many times 6ND in a small model, but a missed unit is a factor of 1,000.
_PLAUSIBLE_RATIOS = (0.1, 30)
# No real table stays below these, unless it counts in millions or the like.
_LEAST_MAXIMA = {"params": 1e4, "tokens": 1e4, "flops": 1e6}


_SCALE = ("params", "tokens", "flops", "step")
# A table does not give the vocabulary size. No vocabulary in use is smaller than that of bytes.
_LEAST_UNIFORM_LOSS = math.log(256)


def with_status(frame: pd.DataFrame) -> pd.DataFrame:
    """Gives each row a status. Only a row with a finite loss can be finished."""
    status = frame["status"] if "status" in frame else pd.Series(Status.FINISHED.value, frame.index)
    lacks_loss = (status == Status.FINISHED) & ~np.isfinite(frame.loss)
    return frame.assign(status=status.mask(lacks_loss, Status.NO_LOSS.value))


def is_finished(frame: pd.DataFrame) -> pd.Series:
    """Marks the rows that may be fitted."""
    return frame.status == Status.FINISHED


def check_variant_count(source: Runs, frame: pd.DataFrame) -> None:
    """Refuses more variants than a report can hold."""
    count = len(set(frame.get("variant", ())) - {""})
    if count > MAX_VARIANTS:
        raise UserError(
            f"{source.source} has {count} variants, over the limit of {MAX_VARIANTS}. {NOT_A_VARIANT} "
            "Name the right column with --column variant=HEADER, or choose rows with --where."
        )


def check_values(source: Runs, frame: pd.DataFrame) -> None:
    """Refuses a finished run whose loss or scale is not positive, or which lacks a value that the others have."""
    finished = frame[is_finished(frame)]

    def refuse(faulty: pd.Series, problem: str, role: str) -> None:
        if faulty.any():
            run = finished[faulty].iloc[0]
            raise UserError(f"{source.source}, {source.place(run)}: {problem.format(role=role, value=run[role])}")

    for role in ("loss", *SCALE):
        if role in frame:
            if role != "loss" or not source.is_score:
                refuse(finished[role] <= 0, "{role} must be positive, got {value:g}.", role)
            refuse(~np.isfinite(finished[role]), "the run has a loss but no {role}.", role)
    for role in ("variant", "size"):
        if role in frame:
            refuse(finished[role] == "", "the {role} is blank. Fill it in on every row.", role)


def with_scale(source: Runs, frame: pd.DataFrame, convention: str, warnings: list[str]) -> pd.DataFrame:
    """Completes the three measures by C = 6ND where two are known. The FLOPs are NaN where they cannot be known."""
    given = [role for role in SCALE if role in frame]
    if convention == "6nd" and len(given) < 2:
        raise UserError(f"{source.source}: the convention 6nd needs params and tokens.")

    frame = frame.copy()
    if len(given) == 2:
        (missing,) = set(SCALE) - set(given)
        frame[missing] = _from_the_other_two(frame, missing)
        warnings.append(f"The table has no {missing}; they follow from C = 6ND.")
    elif len(given) == 3 and convention == "6nd":
        frame["flops"] = _from_the_other_two(frame, "flops")
    elif len(given) == 3:
        ratio = (frame.flops / _from_the_other_two(frame, "flops")).median()
        if ratio <= _PLAUSIBLE_RATIOS[0] or ratio >= _PLAUSIBLE_RATIOS[1]:
            warnings.append(f"The flops are {ratio:.3g} times 6ND. Check the units, and set them with --unit.")
    elif "flops" not in given:
        frame["flops"] = math.nan

    for role in given:
        largest = frame[role].max()
        if largest < _LEAST_MAXIMA[role] and not source.is_ours:
            warnings.append(f"The largest {role} value is {largest:g}. If it has a unit, give --unit.")
    return frame


def describe_convention(source: Runs, convention: str) -> str:
    """Says how the FLOPs were counted, for the labels of tables and axes."""
    if convention == "6nd":
        return SIX_ND
    if "flops" in source.frame:
        return "full count" if source.is_ours else "as in the table"
    return SIX_ND if "params" in source.frame and "tokens" in source.frame else "unknown"


def _from_the_other_two(frame: pd.DataFrame, role: str) -> pd.Series:
    if role == "flops":
        return _FLOPS_PER_PARAM_AND_TOKEN * frame.params * frame.tokens
    other = frame.tokens if role == "params" else frame.params
    return frame.flops / (_FLOPS_PER_PARAM_AND_TOKEN * other)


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
    if source.is_score and not source.is_ours:
        return frame
    finished = with_main_loss(frame[is_finished(frame)])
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
