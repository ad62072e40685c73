"""The record of a study's folder: its settings, and where its runs are."""

import re
from typing import Any, ClassVar, Literal

import pydantic

from attnres_jax.records.fairness import Mismatch
from attnres_jax.records.files import CheckedRecord, Record
from attnres_jax.records.run import RunFacts

RUNS = "runs"
REPORT = "report"
# Under `report: grid`, a size's name gives its width and its heads, each per block: d45_h0.3.
GRID_SIZE = re.compile(r"d(\d+(?:\.\d+)?)_h(\d+(?:\.\d+)?)")

ReportKind = Literal["scaling", "ablation", "block_size", "grid", "depth"]
RateBasis = Literal["tuned", "edge", "fitted", "borrowed"]
# A value that `tuning.settings` can try.
SettingValue = bool | int | float | str | None

# The run key of the learning rate, which every search varies.
RATE = "optimizer.lr"
# What `PlannedRun.searched` says of a trial that is there to give all variants equally many,
SPARE = "spare"
# of one that repeats a winner or a close rival on a further seed,
CONFIRM = "confirm"
# and of a run that was to be reported but collapsed or diverged, so that its size and variant got a lower rate.
RETREAT = "retreat"


class PlannedRun(RunFacts):
    """A run that the study calls for, whether or not it has started."""

    folder: str | None
    """The name of its folder under `runs/`. It is None until tuning has settled its learning rate."""

    settings: dict[str, SettingValue] = pydantic.Field(default_factory=dict)
    """Its values of the settings that are tuned for its variant, by dotted key. The rate is in `lr`."""

    searched: str | None = None
    """For a trial, the key whose search first called for it, or `SPARE`, `CONFIRM` or `RETREAT`."""


class ChosenRate(Record):
    """The learning rate and the other settings that tuning chose for one size and variant."""

    size: str

    variant: str

    lr: float
    """The peak learning rate."""

    basis: RateBasis
    """It won its grid (`tuned`), won on the grid's edge (`edge`), follows from other sizes (`fitted`), or is
    another variant's (`borrowed`)."""

    settings: dict[str, SettingValue] = pydantic.Field(default_factory=dict)
    """The chosen values of the other settings that are tuned for the variant, by dotted key."""

    edges: list[str] = pydantic.Field(default_factory=list)
    """The keys of `settings` whose value won on the edge of a grid that could grow no further."""

    tuned_at: str | None = None
    """With `horizons`, the size whose trials made the choice, if that is another horizon of the same model."""

    predicted_lr: float | None = None
    """At `tuning.check_size`, the rate that the smaller sizes predicted. It differs from `lr` if a neighbour won."""


class StudyManifest(CheckedRecord):
    """The study as it was last swept. Its settings are those of `StudyConfig`, which explains them fully."""

    FILE: ClassVar[str] = "study.json"
    # A setting that a study file gains is stored without being named here.
    model_config = pydantic.ConfigDict(extra="allow")

    name: str | None
    """The study's name. A sweep refuses a folder that holds another."""

    description: str

    base: dict[str, Any]
    """The settings that all runs share."""

    sizes: dict[str, dict[str, Any]]
    """Each size's own settings."""

    variants: dict[str, dict[str, Any]]
    """Each variant's own settings."""

    seeds: list[int]
    """The seeds of the reported runs."""

    baseline: str
    """The variant that the others are compared with, with its default resolved."""

    budgets: list[float] | None
    """The FLOPs of an isoFLOP grid."""

    horizons: list[float] | None = None
    """The lengths, in tokens per parameter, to which each size is trained from one trunk."""

    tuning: dict[str, Any] | None
    """The study file's `tuning` block, with its defaults filled in."""

    allow_mismatch: list[Mismatch]
    """The fields in which compared runs may differ."""

    report: ReportKind
    """Which kind of report the study asks for."""

    runs: list[PlannedRun]
    """The reported runs."""

    trials: list[PlannedRun]
    """The tuning trials that have been called for so far."""

    learning_rates: list[ChosenRate]
    """The rates that tuning has settled so far."""
