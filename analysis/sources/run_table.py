"""The runs to analyse, in one form whatever their source."""

import dataclasses
import enum

import pandas as pd

from attnres_jax.records.study import Mismatch, ReportKind

# The value of a setting whose cell is empty. A setting that is not known at all is NaN.
BLANK = "(blank)"


class LossUnit(enum.StrEnum):
    """What a source's losses measure. A perplexity is turned into nats when it is read."""

    NATS = "nats"
    BITS_PER_BYTE = "bits per byte"

    SCORE = "its own unit"
    """It is no loss but a score, such as an accuracy. It has gaps, and no law."""


@dataclasses.dataclass(frozen=True)
class Design:
    """What a study asks of its analysis. Its folder and its tables both hold this."""

    name: str | None
    description: str
    """Free text from the study file. The tables do not hold it."""

    baseline: str | None
    """The variant that the others are compared with. It is None if merged sources do not settle it."""

    report: ReportKind
    """The kind of report. Only `scaling` calls for a law."""

    budgets: tuple[float, ...]
    """The FLOPs of an isoFLOP grid, or nothing for a ladder."""

    allow_mismatch: tuple[Mismatch, ...]
    """The fields in which compared runs may differ."""

    tuning: str | None
    """The protocol by which the study was tuned, if it was."""


@dataclasses.dataclass
class Runs:
    """Everything that was read from one source, or from several that were merged."""

    source: str
    """What messages call the source."""

    frame: pd.DataFrame
    """A row for each reported run, or each row of a table, and a column for each role and setting that is known."""

    warnings: list[str]
    """What the reader had to assume or to leave out."""

    provenance: dict[str, str]
    """Where the numbers come from, for the foot of the report."""

    notes: list[str] = dataclasses.field(default_factory=list, kw_only=True)
    """What is known of the source, and has no bearing on a verdict."""

    settings: tuple[str, ...] = ()
    """The columns of `frame` that hold hyperparameters without a role. Their cells are text, or NaN if unknown."""

    possible_settings: tuple[str, ...] = ()
    """Columns of somebody's table whose values look like those of a setting, but whose header says nothing."""

    loss_unit: LossUnit = LossUnit.NATS
    """What the column `loss` measures."""

    higher_is_better: bool = False
    """Whether it is a score of which more is better."""

    is_ours: bool = False
    """Whether a sweep wrote the source. Its FLOPs are then the full count, and its tuning trials stand apart."""

    design: Design | None = None
    """What the study asks for, if the source is a study that says so."""

    trials: pd.DataFrame = dataclasses.field(default_factory=pd.DataFrame)
    """A study's tuning trials, with the columns of `frame`."""

    curves: pd.DataFrame = dataclasses.field(default_factory=pd.DataFrame)
    """A row for each logged step of each run. A measure that was not logged at that step is NaN."""

    dynamics: pd.DataFrame = dataclasses.field(default_factory=pd.DataFrame)
    """Each run's last magnitudes, with a row for each sublayer."""

    validation_set: str | None = None
    """The name of the further validation set or the task that `loss` was measured on, if it is not the main one."""

    is_earlier: bool = False
    """Whether these are a study's results from before it changed, read from its folder `earlier/N`."""

    notices: list[str] = dataclasses.field(default_factory=list)
    """The warnings that come first: which files are damaged, and that the results are not the study's present ones."""

    @property
    def is_score(self) -> bool:
        return self.loss_unit == LossUnit.SCORE

    @property
    def measure(self) -> str:
        """What sentences and labels call the column `loss`."""
        return "score" if self.is_score else "loss"

    def place(self, run: pd.Series) -> str:
        """Names one row of `frame`, so that the user can find it."""
        is_table_row = pd.notna(run.get("row")) and not self.is_ours
        place = f"row {run['row']:.0f}" if is_table_row else f"{run['size']} {run['variant']} seed {run['seed']}"
        return f"{place} of {run['origin']}" if "origin" in run else place
