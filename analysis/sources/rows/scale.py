"""Parameters, tokens and FLOPs: filling in the one that a table lacks, and doubting their units."""

import math

import pandas as pd

from analysis.sources.run_table import Runs
from analysis.sources.tables.roles import SCALE
from attnres_jax.base.errors import UserError

SIX_ND = "6ND"
# The 6 of C = 6ND.
_FLOPS_PER_PARAM_AND_TOKEN = 6.0
# Attention scores and the head can cost many times 6ND in a small model, but a missed unit is a factor of 1,000.
_PLAUSIBLE_RATIOS = (0.1, 30)
# No real table stays below these, unless it counts in millions or the like.
_LEAST_MAXIMA = {"params": 1e4, "tokens": 1e4, "flops": 1e6}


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
