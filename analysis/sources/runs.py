"""The runs to analyse, whatever their source."""

import dataclasses

import pandas as pd

from attnres_jax.records import Record

MAGNITUDES = ("hidden_rms", "output_rms", "sublayer_grad_norm", "depth_entropy")


@dataclasses.dataclass
class Runs:
    """`frame` has a row per run and a column per role that the source has."""

    source: str
    frame: pd.DataFrame
    warnings: list[str]
    provenance: dict[str, str]
    trials: pd.DataFrame = dataclasses.field(default_factory=pd.DataFrame)  # Learning-rate trials.
    study: Record | None = None  # The manifest, when the source is a study's folder.
    metrics: pd.DataFrame = dataclasses.field(default_factory=pd.DataFrame)  # Training curves.
    dynamics: pd.DataFrame = dataclasses.field(default_factory=pd.DataFrame)  # The last magnitudes, a row per sublayer.
    scores: pd.DataFrame = dataclasses.field(default_factory=pd.DataFrame)  # From `attnres evaluate`.
    is_ours: bool = False  # From a sweep, whose FLOPs are the full count.

    def place(self, run: pd.Series) -> str:
        return f"row {run['row']}" if "row" in run else f"{run['size']} {run['variant']} seed {run['seed']}"
