"""The results of an analysis, as fit.json stores them and `attnres fit --json` prints them."""

import math
from typing import Annotated, Any, ClassVar, Self

import pydantic

from analysis.compare.pairs import Pairing
from analysis.compare.verdict import Verdict
from analysis.fits.estimates import Estimate
from analysis.fits.forms import Form
from analysis.sources.differences import Difference
from analysis.sources.rows.values import Instability
from analysis.sources.run_table import LossUnit
from attnres_jax.records.files import Record, StoredRecord


def _none_unless_finite(value: Any) -> Any:
    is_unknown = isinstance(value, float) and not math.isfinite(value)
    return None if is_unknown else value


# JSON has neither NaN nor infinity. Both become null, which stands for what the data cannot give.
type Number = Annotated[
    float,
    pydantic.BeforeValidator(lambda value: math.nan if value is None else value),
    pydantic.PlainSerializer(_none_unless_finite),
]
type Label = Annotated[int | str | None, pydantic.BeforeValidator(_none_unless_finite)]


class Interval(Record):
    """A value with its 95% interval."""

    value: Number
    low: Number
    """The lower end, or null if the data support no interval."""

    high: Number
    """The upper end, likewise."""

    @classmethod
    def of(cls, estimate: Estimate, **fields: Any) -> Self:
        """Takes the interval from `estimate`, and a subclass's other fields as they are."""
        return cls(value=estimate.value, low=estimate.low, high=estimate.high, **fields)

    @property
    def estimate(self) -> Estimate:
        """The same three numbers, to compute with or to show."""
        return Estimate(self.value, self.low, self.high)


class HeldOutRecord(Record):
    """The largest size, predicted by a fit to the others."""

    size: str
    predicted: Number
    """The loss that the smaller sizes lead one to expect."""

    measured: Number
    error: Number
    """The first minus the second."""


class OptimalRecord(Record):
    """The sizes that make the most of a given compute."""

    flops: Number
    """The compute, as chosen with `--at`."""

    params: Number
    tokens: Number


class ResidualRecord(Record):
    """How far one cell lies from its variant's law."""

    size: str
    flops: Number
    loss: Number
    """The geometric mean of its seeds' losses."""

    predicted: Number
    """The law's loss for it."""

    residual: Number
    """`loss` minus `predicted`."""


class LawRecord(Record):
    """One variant's scaling law. It has only the parameters of its form."""

    E: Number = math.nan
    """The floor: the loss that no compute removes."""

    A: Number
    """The prefactor of the power of compute, in PFLOP/s-days, or under `chinchilla` of the power of the parameters."""

    B: Number = math.nan
    """The prefactor of the power of the tokens."""

    alpha: Number
    """The exponent that goes with A."""

    beta: Number = math.nan
    """The exponent that goes with B."""

    params_exponent: Number = math.nan
    """Under `isoflop`, the power of compute with which the best number of parameters grows."""

    tokens_exponent: Number = math.nan
    """The same for the best number of tokens."""

    intervals: dict[str, tuple[Number, Number]]
    """The 95% interval of each parameter. Its ends are null for a pinned one."""

    errors: dict[str, Number]
    """The standard error of each parameter."""

    held_out: HeldOutRecord | None
    """A test of the law, if the smaller sizes suffice for a fit."""

    optimal: OptimalRecord | None
    """The best sizes, under `chinchilla` and `isoflop`."""

    residuals: list[ResidualRecord]
    """The fitted cells, from the least compute to the most."""


class SizeRecord(Interval):
    """The multiplier at one size. It has an interval if the size has several seeds."""

    size: str


class AtRecord(Interval):
    """The multiplier at one compute, read off its trend line."""

    flops: Number
    """The variant's compute."""

    extrapolated: bool
    """Whether that lies outside the measured range."""


class TrendRecord(Interval):
    """The factor by which the multiplier changes when the cost grows tenfold."""

    sign: int
    """1 if the multiplier rises with size, -1 if it falls, and 0 if the data show neither."""

    smallest: Interval
    """The multiplier on the trend line at the smallest size."""

    largest: Interval
    """The same at the largest size."""


class MultiplierRecord(Interval):
    """The baseline's cost of reaching the variant's loss over the variant's cost, pooled over the sizes."""

    verdict: Verdict
    """Whether the variant is better. It rests on `corrected`, on the sizes and on the trend."""

    method: Pairing
    seeds_needed: int | None
    """The seeds per size that would settle an inconclusive case, if any number would."""

    per_size: list[SizeRecord]
    """The multiplier at each size that both variants have."""

    comparisons: int = 1
    """The number of variants that were compared with the baseline."""

    corrected: Interval | None = None
    """The wider interval that holds for all those variants at once."""

    trend: TrendRecord | None = None
    """How the multiplier changes with size."""

    local_slope: bool = False
    """Whether each size was read at its own slope of the curve, and not at that of one straight line."""


class ComputeMultiplierRecord(MultiplierRecord):
    """One variant's multiplier in FLOPs, and what goes with it."""

    at: AtRecord
    """Its value at the compute chosen with `--at`."""

    wall_clock: MultiplierRecord | None
    """The multiplier in seconds of training, or null if those cannot be compared."""

    lost_pairs: int
    """The number of pairs of which a run has no usable loss."""

    without_outliers: "ComputeMultiplierRecord | None" = None
    """The multiplier without the outliers of both variants, if they have any and enough sizes remain."""


class GapRecord(Interval):
    """The variant's loss minus the baseline's at one size, on the seeds that both have."""

    size: str
    pairs: int
    """The number of seeds. With one, there is no interval."""

    flops: Number
    """The baseline's compute at this size, if it is known."""

    loss: Number = math.nan
    """The variant's mean loss on those seeds."""

    baseline_loss: Number = math.nan
    """The baseline's."""

    verdict: Verdict | None = None
    """Whether the variant's loss is lower, whatever it cost. It is corrected for the number of variants."""

    corrected_low: Number = math.nan
    """The lower end of the wider interval that holds for all variants at once, on which the verdict rests."""

    corrected_high: Number = math.nan
    """Its upper end."""


class RunName(Record):
    variant: str
    size: Label
    seed: Label
    """Its seed, or blank."""


class ScoreRecord(RunName):
    """One downstream score of one run."""

    score: str
    value: Number


class ScoreComparison(Record):
    """One variant against the baseline on one further score."""

    score: str
    """Its column, such as `eval.hellaswag.acc`."""

    label: str
    variant: str
    unit: LossUnit
    higher_is_better: bool

    baseline_value: Number
    """The baseline's score, as a mean over the sizes."""

    gap: Interval
    """The variant's score minus the baseline's, as a mean over the sizes. It charges nothing for extra FLOPs."""

    corrected_gap: Interval
    """The same with the wider interval that holds for all scores and variants at once."""

    multiplier: Interval | None
    """The pooled multiplier in FLOPs, if the score is a loss that clearly falls with compute."""

    corrected_multiplier: Interval | None

    at_chance: bool
    """Whether both are no better than a guess, even at the largest size."""

    verdict: Verdict | None
    """It rests on `corrected_multiplier`, or else on `corrected_gap`. It is null at chance, and without an interval."""


class LostRunRecord(RunName):
    """A run that has no loss to fit."""

    status: str
    """What became of it, in our words or those of the table."""

    row: Label
    """Its row, if it comes from a table."""


class Outlier(RunName):
    """A run whose loss stands out. Every result includes it, unless its key says otherwise."""

    size: str
    seed: str

    loss: Number

    expected: Number
    """The loss that its peers would lead one to expect."""

    place: str
    """Where to find it."""

    label: Any = pydantic.Field(default=None, exclude=True)
    """Its index in the frame of runs. It is not stored."""


class HorizonRecord(Record):
    """One variant against the baseline at one horizon."""

    horizon: float
    """The length of training, in tokens per parameter."""

    multiplier: MultiplierRecord | None
    """The multiplier in FLOPs along the ladder of sizes at this horizon, if there are enough of them."""

    gaps: list[GapRecord]
    """The gaps in loss at those sizes."""

    lost_pairs: int
    """The number of pairs of which a run has no usable loss."""


class LengthsRecord(Record):
    """One variant against the length of training."""

    by_horizon: list[HorizonRecord]
    """From the shortest to the longest."""

    per_doubling: Interval
    """The factor by which the multiplier changes when training is twice as long."""

    sign: int
    """1 if the multiplier rises with the length, -1 if it falls, and 0 if the data show neither."""


class HorizonsRecord(Record):
    """What a study with several horizons adds."""

    main: float
    """The horizon that `multipliers` and `gaps` are about, and `fits` too unless its form is `chinchilla`."""

    laws: dict[str, LawRecord]
    """Each variant's L(N, D), through all its branches."""

    variants: dict[str, LengthsRecord]
    """Each variant but the baseline."""


class AgainstBest(Interval):
    """A variant's loss at one shape minus the baseline's at its best shape."""

    size: str
    """The variant's shape."""

    verdict: Verdict
    """It is corrected for the number of variants and shapes, and for the choice of the best one."""


class Depths(Record):
    """What a study of depth adds."""

    blocks: dict[str, int]
    """The transformer blocks of each shape, from the shallowest."""

    best_shape: str
    """The shape at which the baseline's mean loss is lowest."""

    helps_from: dict[str, str | None]
    """For each variant, the shallowest shape from which on every gap has the verdict `better`, or null."""

    against_best: dict[str, list[AgainstBest]]
    """By variant, for all but the baseline."""


class Effort(Record):
    """What was spent on tuning one variant."""

    trials: int
    """The trials that have ended."""

    flops: Number
    """Their compute. One that collapsed, diverged or failed counts in full."""

    seconds: Number
    """Their device-seconds of steady training."""

    settings: list[str]
    """The settings of which they tried several values. The learning rate is `lr`."""


class Alternative(Record):
    """A comparison as it would be if tuning had chosen the next value of one setting, for one side."""

    arm: str
    """The variant or the baseline."""

    setting: str
    """Its dotted key, or `lr`."""

    step: str
    """`lower` or `higher` for a number, and otherwise the other value itself."""

    values: list[str]
    """What that step leads to at the tuned sizes."""

    loss_change: Number
    """The neighbour's loss minus that of the chosen value, as a mean over those sizes. It is null if it diverged."""

    sizes: int
    """The number of those sizes."""

    diverged: int
    """At how many of them it diverged."""

    ties: int | None
    """At how many it lost by less than the seeds' noise. It is null if no run had several seeds."""

    multiplier: Interval
    """The multiplier in FLOPs once that side is charged the compute that this loss is worth."""

    gap: Number
    """The variant's loss minus the baseline's then, as a mean over the sizes."""

    verdict: Verdict | None
    """The verdict then: that on the multiplier, or else the one that all gaps share."""


class TuningRecord(Record):
    """How a study was tuned."""

    effort: dict[str, Effort]
    """By variant."""

    neighbours: dict[str, list[Alternative]]
    """By variant, for all but the baseline."""

    rate_sensitivity: dict[str, Interval] = pydantic.Field(default_factory=dict)
    """By variant, the loss that a rate costs which is off by a factor of 2. It is null if such a trial diverged."""


class FitRecord(StoredRecord):
    """All the numbers of one analysis. Its dictionaries are keyed by variant."""

    FILE: ClassVar[str] = "fit.json"

    form: Form
    """The form of the laws."""

    flop_convention: str
    baseline: str | None
    """The variant that the others are compared with, if there is one."""

    fits: dict[str, LawRecord]
    """The scaling laws. There are none if the sizes allow none."""

    multipliers: dict[str, ComputeMultiplierRecord]
    """The compute multipliers, likewise."""

    gaps: dict[str, list[GapRecord]]
    """The gaps in loss, which need no law."""

    scores: list[ScoreRecord]
    """The scores that `attnres evaluate` gave."""

    score_comparisons: list[ScoreComparison] = pydantic.Field(default_factory=list)
    """Each variant against the baseline, on those of them that all runs have."""

    lost_runs: list[LostRunRecord]
    """The runs that collapsed, diverged, failed or are missing."""

    unstable: dict[str, Instability] = pydantic.Field(default_factory=dict)
    """The variants of which some runs collapsed or diverged."""

    warnings: list[str]
    """What could change a verdict, or make these numbers mislead."""

    notes: list[str] = pydantic.Field(default_factory=list)
    """What helps to read them, and changes no verdict."""

    no_law: str | None = None
    """Why there are no laws, if there are none."""

    differences: dict[str, list[Difference]] = pydantic.Field(default_factory=dict)
    """The settings besides the scheme in which each variant differs from the baseline."""

    outliers: list[Outlier] = pydantic.Field(default_factory=list)
    gaps_without_outliers: dict[str, list[GapRecord]] = pydantic.Field(default_factory=dict)
    """The gaps once more, for the variants that those runs touch."""

    loss_unit: str = "nats"
    """What the losses measure: `nats`, `bits per byte`, or for a score `its own unit`."""

    higher_is_better: bool = False
    """Whether they are scores of which more is better."""

    validation_set: str | None = None
    """The further validation set or task that they were measured on, or null for the main one."""

    is_earlier: bool = False
    """Whether these are a study's results from before it changed, as its new runs are not done."""

    horizons: HorizonsRecord | None = None
    """The results against the length of training, for a study with several horizons."""

    tuning: TuningRecord | None = None
    """The effort of tuning, and how much the verdicts depend on its choices, for a study with trials."""

    depths: Depths | None = None
    """The results along the depth, under `report: depth`."""
