"""Which rows have a loss and usable values, and filling in whichever of parameters, tokens and FLOPs a table lacks."""

import math

import numpy as np
import pandas as pd

from analysis.sources.run_table import Runs
from analysis.sources.tables.roles import SCALE
from analysis.sources.tables.size_limits import MAX_VARIANTS
from attnres_jax.base.errors import UserError
from attnres_jax.records.status import Status

NOT_A_VARIANT = "A column of run names is not a variant."
SIX_ND = "6ND"
# The 6 of C = 6ND.
_FLOPS_PER_PARAM_AND_TOKEN = 6.0
# Attention scores and the head can cost many times 6ND in a small model, but a missed unit is a factor of 1,000.
_PLAUSIBLE_RATIOS = (0.1, 30)
# No real table stays below these, unless it counts in millions or the like.
_LEAST_MAXIMA = {"params": 1e4, "tokens": 1e4, "flops": 1e6}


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
