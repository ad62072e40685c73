"""Giving each row a size and a cell, by which the runs of different variants are paired.

With horizons, the branches of one model and seed share their noise. At any one horizon, each row comes from a trunk of
its own, so variants are compared horizon by horizon.
"""

import math

import numpy as np
import pandas as pd

from analysis.sources import names
from analysis.sources.run_table import Runs

# Budgets within this relative distance are the same, as logs often differ by a step.
SAME_BUDGET = 1e-3
# A scheme's own parameters may make a model this many times larger, and leave it the same size.
_SAME_MODEL = 1.25
_ONE_SIZE = "one size"
_STEP = "step "


_SIZES_OF_A_LADDER = 3


def with_cells(source: Runs, frame: pd.DataFrame) -> pd.DataFrame:
    """Adds `cell`, and whichever of `variant`, `seed` and `size` the source lacks.

    A cell is named after its size, and also after its budget if some variant has that size at several budgets.
    """
    frame = frame.assign(variant=frame.get("variant", names.NO_VARIANT), seed=frame.get("seed", ""))
    frame["seed"] = frame.seed.astype(str)
    if "size" not in frame:
        frame["size"] = _sizes(frame)

    budget = _budget(source, frame)
    by_model = budget.groupby([frame.variant, frame["size"]])
    model_has_budgets = by_model.transform("max") > by_model.transform("min") * (1 + SAME_BUDGET)
    size_has_budgets = model_has_budgets.groupby(frame["size"]).transform("any")
    if frame.variant.nunique() > 1:
        budget = snap(budget, SAME_BUDGET)
    budget_labels = (_STEP if budget.name == "step" else "") + _labels(budget)
    with_budget = (frame["size"] + " at " + budget_labels).str.removeprefix(f"{_ONE_SIZE} at ")
    return frame.assign(cell=with_budget.where(size_has_budgets, frame["size"]))


def at_cell(cell: str) -> str:
    """Returns the words that place a number in a sentence: ` at size 194M`, ` at step 2k`, or none."""
    if cell == _ONE_SIZE:
        return ""
    return f" at {cell}" if cell.startswith(_STEP) else f" at size {cell}"


def snap(values: pd.Series, tolerance: float) -> pd.Series:
    """Replaces each group of values that lie within a relative `tolerance` of their smallest with that smallest."""
    smallest = -math.inf
    snapped = {}
    for value in np.sort(values.dropna().unique()):
        if value > smallest * (1 + tolerance):
            smallest = value
        snapped[value] = smallest
    return values.map(snapped).astype(float)


def _budget(source: Runs, frame: pd.DataFrame) -> pd.Series:
    """How long each row's model had trained, in the best measure that the table has."""
    if "tokens" in source.frame:
        return frame.tokens
    if frame.flops.isna().all() and "step" in frame:
        return frame.step
    return frame.flops


def _sizes(frame: pd.DataFrame) -> pd.Series:
    if "params" in frame:
        return _labels(_params_of_partners(frame))
    if frame.flops.notna().any():
        return _labels(frame.flops)
    if "tokens" in frame:
        return _labels(snap(frame.tokens, SAME_BUDGET)) + " tokens"
    return pd.Series(_ONE_SIZE, frame.index)


def _labels(values: pd.Series) -> pd.Series:
    """Returns short labels, which are made longer only where two values would share one."""
    short = values.map(names.count_label).astype(str)
    is_unambiguous = values.groupby(short).transform("nunique") <= 1
    return short.where(is_unambiguous, values.map("{:.15g}".format))


def _params_of_partners(frame: pd.DataFrame) -> pd.Series:
    """Returns for each row the parameters of the baseline's model that it is to be compared with, or else its own.

    A variant often has a few more parameters than the baseline. That it was trained on the same tokens shows that
    the two belong together. The multiplier still charges each with its own FLOPs.
    """
    variants = list(frame.variant.unique())
    if len(variants) < 2:
        return frame.params
    reference = next((name for name in names.BASELINES if name in variants), variants[0])
    tokens = snap(frame.tokens, SAME_BUDGET) if "tokens" in frame else 0.0
    models = frame[["variant", "params"]].assign(tokens=tokens).dropna().drop_duplicates()

    params = frame.params.copy()
    for variant, own_models in models.groupby("variant"):
        partners = _partners(own_models, models[models.variant == reference])
        rows = (frame.variant == variant) & frame.params.isin(partners)
        params[rows] = frame.params[rows].map(partners).astype(float)
    return params


def _partners(models: pd.DataFrame, references: pd.DataFrame) -> dict[float, float]:
    """Matches the parameter counts that only one of two variants has. The result is empty unless it is one to one."""
    unmatched = models[~models.params.isin(references.params)]
    unmatched_references = references[~references.params.isin(models.params)]
    pairs = set()
    for params, tokens in zip(unmatched.params, unmatched.tokens, strict=True):
        candidates = unmatched_references.params[unmatched_references.tokens == tokens].to_numpy()
        if len(candidates) == 0:
            continue
        ratios = np.maximum(candidates / params, params / candidates)
        tokens_identify_both = (models.tokens == tokens).sum() == 1 and (references.tokens == tokens).sum() == 1
        if ratios.min() <= _SAME_MODEL or tokens_identify_both:
            pairs.add((params, candidates[ratios.argmin()]))
    partners = dict(pairs)
    is_one_to_one = len(pairs) == len(partners) == len(set(partners.values()))
    return partners if is_one_to_one else {}


def has_branches(frame: pd.DataFrame) -> bool:
    """Tells whether the rows have several horizons."""
    return "horizon" in frame and frame.horizon.nunique() > 1


def model_of(size: str) -> str:
    """Returns the name of a size without its horizon: `small@20` is `small`."""
    return size.rpartition("@")[0] or size


def as_branches(frame: pd.DataFrame) -> pd.DataFrame:
    """Gives the rows of one variant, model and seed the same `run`.

    They do not go by their `trunk`, since runs of one seed are alike even where they were trained apart.
    """
    labels = frame.variant + ", " + frame["size"].map(model_of) + ", seed " + frame.seed
    return frame.assign(run=labels.where(frame.horizon.notna(), frame.run))


def at_horizon(frame: pd.DataFrame, horizon: float) -> pd.DataFrame:
    """Returns the rows of one horizon, and those of a merged source that has no horizons."""
    return frame[(frame.horizon == horizon) | frame.horizon.isna()]


def main_horizon(finished: pd.DataFrame) -> float:
    """Returns the horizon of the headline: the longest, unless too few of its sizes have finished for a ladder."""
    sizes = finished.groupby("horizon")["size"].nunique()
    enough = min(sizes.max(), _SIZES_OF_A_LADDER)
    return float(sizes.index[sizes >= enough].max())
