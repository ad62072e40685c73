"""The record of a study's folder: its settings, where its runs are, and how they ended."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, get_args

import pydantic

from attnres_jax.records.files import CheckedRecord, Record
from attnres_jax.records.run import Outcome, Result, RunFacts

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


EARLIER = "earlier"


# The fingerprints of the data. Losses on other text, or in other tokens, are on another scale.
# The fields in which compared runs must agree. A study checks them before it trains, and the analysis afterwards.
DataField = Literal["corpus", "tokenizer", "packing", "eval_set"]
# These may change along the ladder, but not between the variants of one size.
SizeField = Literal["tokens", "schedule", "warmup"]
# What `allow_mismatch` may name.
Mismatch = Literal[DataField, SizeField]

SHARED_BY_ALL: tuple[DataField, ...] = get_args(DataField)
SHARED_BY_SIZE: tuple[SizeField, ...] = get_args(SizeField)
MISMATCHES: tuple[Mismatch, ...] = get_args(Mismatch)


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


class Published(Record):
    """What the runs of a publication had, so that a sweep of its study file can say what differs."""

    fingerprints: dict[str, list[str]]
    """Those of their data, for each of `SHARED_BY_ALL`."""

    versions: dict[str, list[str]]
    """Those of Python and of the packages."""

    identities: list[str]

    def on_other_data(self, fingerprints: Sequence[Mapping[str, str]]) -> list[str]:
        """Returns a sentence if runs with these fingerprints do not have the published data."""
        pairs = dict.fromkeys(pair for of_run in fingerprints for pair in of_run.items())
        fields = dict.fromkeys(field for field, value in pairs if value not in self.fingerprints.get(field, [value]))
        if not fields:
            return []
        return [f"The data differ from the published study's, in {', '.join(fields)}. So will the losses."]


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

    published: Published | None = None
    """What the study file says of the publication that it comes from."""

    runs: list[PlannedRun]
    """The reported runs."""

    trials: list[PlannedRun]
    """The tuning trials that have been called for so far."""

    learning_rates: list[ChosenRate]
    """The rates that tuning has settled so far."""


def run_folders(study_folder: Path) -> list[Path]:
    """Returns the folder of each run that was ever started in a study, whether or not the study still reports it."""
    runs = study_folder / RUNS
    if not runs.is_dir():
        return []
    return sorted(folder for folder in runs.iterdir() if folder.is_dir())


def read_outcome(run_folder: Path) -> Outcome | None:
    """Returns how a run ended. It is None until the run ends, and if its result is damaged."""
    result = Result.read_if_intact(run_folder)
    if result is None:
        return None
    return Outcome(status=result.status, val_loss=result.val_loss)


def read_outcomes(study_folder: Path) -> dict[str, Outcome | None]:
    """Returns `read_outcome` of each run that was ever started in a study, by the name of its folder."""
    return {folder.name: read_outcome(folder) for folder in run_folders(study_folder)}


def earlier_versions(study_folder: Path) -> list[Path]:
    """Returns the folders that hold a study's tables from before each change to it, the oldest first."""
    manifests = (study_folder / EARLIER).glob(f"*/{StudyManifest.FILE}")
    folders = [manifest.parent for manifest in manifests if manifest.parent.name.isdecimal()]
    return sorted(folders, key=lambda folder: int(folder.name))
