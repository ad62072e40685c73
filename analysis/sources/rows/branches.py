"""The rows of a study with horizons. The branches of one model and seed share their noise, so they are not independent.

At any one horizon, each row comes from a trunk of its own. So variants are compared horizon by horizon.
"""

import pandas as pd

_SIZES_OF_A_LADDER = 3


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
