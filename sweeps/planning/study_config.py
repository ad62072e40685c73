"""The settings of a study file.

The string under each field is its documentation: `make docs` writes the table in docs/reference/settings.md from it.
"""

import math
from collections.abc import Collection, Iterable
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from attnres_jax.base.errors import suggest
from attnres_jax.base.settings import Count, NonNegative, Positive, Seed, Settings
from attnres_jax.config import BUDGET_KEYS, Label
from attnres_jax.records.study import GRID_SIZE, RATE, Mismatch, Published, ReportKind, SettingValue
from sweeps.planning.study_limits import (
    MAX_CELLS,
    MAX_GRID_VALUES,
    MAX_RUNS,
    MAX_SEEDS,
    MAX_TRIALS,
    MAX_TUNED_KEYS,
    check_limit,
)

# The keys and sections that are refused by their name, with the reason. `spaces.py` judges all others by their effect.
_NOT_TUNABLE = {
    (RATE,): "give its values as tuning.lrs.",
    ("seed", "size", "variant", "plugins", "residual.scheme", "train.init_from"): (
        "it says which runs form a pair. Use `seeds`, `sizes` or `variants`."
    ),
    ("data",): "losses on other data or windows are not comparable, and their runs would form no pairs.",
    tuple(f"train.{key}" for key in BUDGET_KEYS): "the longest run would win. To compare lengths, use `horizons`.",
    ("mesh", "pipeline", "checkpoint", "logging"): "it does not change the loss.",
}


def _distinct(items: list[Any]) -> list[Any]:
    seen = set()
    for item in items:
        if item in seen:
            raise ValueError(f"{item!r} is listed twice.")
        seen.add(item)
    return items


def as_named_layers(value: Any) -> Any:
    """Writes out the short forms of `sizes` and `variants`, so that each name has a mapping of settings.

    A list of names, or a name with nothing after it, means no settings of its own. A value of any other form is
    returned as it is, for validation to refuse.
    """
    if isinstance(value, list) and all(isinstance(name, str) for name in value):
        return {name: {} for name in _distinct(value)}
    if isinstance(value, dict):
        return {name: {} if layer is None else layer for name, layer in value.items()}
    return value


def _check_jobs(value: Any) -> Any:
    """Gives one message, where pydantic would give one for each member of the union."""
    is_count = type(value) is int and value >= 1
    if not is_count and value != "auto":
        raise ValueError(f"should be a whole number from 1 up, or auto, got {value!r}.")
    return value


def _check_seeds(seeds: list[int]) -> list[int]:
    check_limit(len(seeds), MAX_SEEDS, "seeds", "`attnres plan --noise` says how many a study needs.")
    return _distinct(seeds)


def check_tuned_settings(settings: Any) -> Any:
    """Makes sure that each key is one that may be tuned, and has a list of plain values."""
    if not isinstance(settings, dict):
        return settings
    check_limit(len(settings), MAX_TUNED_KEYS, "keys", "Tune those that matter most.")
    for key, values in settings.items():
        for prefixes, reason in _NOT_TUNABLE.items():
            if any(f"{key}.".startswith(f"{prefix}.") for prefix in prefixes):
                raise ValueError(f"{key} cannot be tuned: {reason}")
        is_plain_list = isinstance(values, list) and all(isinstance(value, SettingValue) for value in values)
        if not is_plain_list or len(values) < 2:
            raise ValueError(f"{key} needs a list of two or more numbers or words to try, such as [0.1, 0.3, 1].")
        check_limit(len(values), MAX_GRID_VALUES, f"values of {key}", "A grid grows by itself where it must.")
        if any(isinstance(value, float) and not math.isfinite(value) for value in values):
            raise ValueError(f"{key}: every number must be finite.")
        _distinct(values)
    return settings


TunedSettings = Annotated[dict[str, list[SettingValue]], pydantic.BeforeValidator(check_tuned_settings)]
Jobs = Annotated[Count | Literal["auto"], pydantic.BeforeValidator(_check_jobs)]
Layers = Annotated[dict[Label, dict[str, Any]], pydantic.BeforeValidator(as_named_layers), Field(min_length=1)]
Seeds = Annotated[list[Seed], pydantic.AfterValidator(_check_seeds), Field(min_length=1)]
Numbers = Annotated[list[Positive], pydantic.AfterValidator(_distinct)]


class TuningConfig(Settings):
    """How a study chooses its learning rates and other settings, by trials that are kept apart from its results."""

    protocol: Literal["baseline", "equal"]
    """`baseline` tunes the baseline and gives its rate to every variant, as the paper does. `equal` tunes every
    variant on the same grid of rates."""

    lrs: Annotated[Numbers, Field(min_length=3)]
    """The grid of rates to try, three or more. While a best rate lies on an edge, the grid grows there by one step,
    for all variants of that size."""

    seeds: Seeds = Field(default_factory=lambda: [1000])
    """The seeds on which every point is tried. They must differ from the seeds of the reported runs. Winners are
    [confirmed](../guides/tuning.md#confirming-the-winner) on further ones."""

    sizes: Annotated[list[Label], Field(min_length=1)] | None = None
    """Two or more sizes to tune, by default all. Their values are
    [carried](../guides/tuning.md#from-small-sizes-to-large) to the others. With `length_exponent` and
    `optimizer.base_width`, one size is enough. It cannot go with `budgets`."""

    max_extensions: Annotated[int, Field(ge=0)] = 3
    """How often each grid may grow. A best value that is still on the edge gives a warning."""

    borrow: dict[Label, Label] = Field(default_factory=dict)
    """Under `equal`, maps a variant that is not tuned to the variant whose rate it takes. It takes that one's
    `settings` too, and searches only those that the other lacks."""

    settings: TunedSettings = Field(default_factory=dict)
    """Maps further dotted run keys to the values to try. They are
    [searched one at a time](../guides/tuning.md#the-search),
    for each variant that has the key and does not set it itself. What a scheme declares is tuned without being
    listed."""

    equal_trials: bool = True
    """Under `equal`, a variant whose search ends early goes on until all have had as many trials."""

    length_exponent: Annotated[NonNegative, Field(le=2)] | None = None
    """For the sizes that are not tuned, the rate
    [falls as this power](../guides/tuning.md#from-small-sizes-to-large) of the run's tokens. With
    `optimizer.base_width` it then needs no law in the parameter count."""

    check_size: Label | None = None
    """A size beyond `sizes` at which the predicted rate is tried against its two neighbours."""

    horizon: Positive | None = None
    """The one of `horizons` at which the trials are trained, by default the shortest. All horizons take its choice."""

    @pydantic.model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.sizes is None:
            for key in ("length_exponent", "check_size"):
                if getattr(self, key) is not None:
                    raise ValueError(f"{key} is about sizes that are not tuned, so it needs tuning.sizes.")
        elif len(self.sizes) == 1 and self.length_exponent is None:
            raise ValueError("sizes needs at least 2 sizes, or else length_exponent and optimizer.base_width.")
        elif self.check_size in self.sizes:
            raise ValueError(f"check_size '{self.check_size}' is tuned already. Name a size beyond tuning.sizes.")
        return self


class StudyConfig(Settings):
    """Everything that can be set in a study file. It expands to one run for each size, variant and seed."""

    name: Label | None = None
    """The study's name. A sweep refuses a folder that holds a study of another name."""

    description: str = ""
    """Free text, which `attnres plan` prints."""

    base: dict[str, Any] = Field(default_factory=dict)
    """The run settings that all runs share."""

    sizes: Layers
    """Maps the name of each size to its own run settings. A list of names gives them none."""

    variants: Layers
    """Maps the name of each variant to its own run settings. A list of names gives them none. A variant's name is
    its [scheme](schemes.md) unless it sets `residual.scheme`."""

    cells: dict[str, dict[Label, dict[str, Any]]] = Field(default_factory=dict)
    """Maps a size, and then a variant, to run settings for that pair alone. A publication has its tuned values here.
    With `budgets` or `horizons`, a size is named like `SIZE@VALUE`."""

    seeds: Seeds = Field(default_factory=lambda: [0])
    """The seeds of the reported runs."""

    baseline: Label | None = None
    """The variant that the others are compared with. By default it is `prenorm`, or else the first variant."""

    budgets: Annotated[Numbers, Field(min_length=1)] | None = None
    """Training budgets in FLOPs. They make an isoFLOP grid, in which each size is trained at each budget."""

    tokens_per_param_range: Annotated[list[Positive], Field(min_length=2, max_length=2)] | None = None
    """The least and the most tokens per parameter. Each of `budgets` then has only the sizes within that range."""

    horizons: Annotated[Numbers, Field(min_length=1)] | None = None
    """Training lengths in tokens per parameter. Each size is trained to [each of them](../guides/studies.md#horizons)
    from one trunk. They need `optimizer.schedule: wsd` and `optimizer.warmup_steps`."""

    tuning: TuningConfig | None = None
    """How the learning rates and other settings are [tuned](../guides/tuning.md). By default they are not."""

    allow_mismatch: list[Mismatch] = Field(default_factory=list)
    """The fields in which [compared runs](../explanations/statistics.md#fair-comparison) may differ."""

    report: ReportKind = "scaling"
    """`scaling` fits scaling laws. The others compare losses and fit nothing. `grid` needs size names like
    `d45_h0.3`, which give the width and the heads, each per block. `depth` needs [shapes](../guides/studies.md#depth)
    of equal parameters and tokens."""

    jobs: Jobs = 1
    """How many runs train at once, each on its own [share of the machine](../guides/jobs.md), or `auto`.
    `--jobs` wins."""

    published: Published | None = None
    """`attnres publish` writes this: the `fingerprints` of the data, the libraries' `versions` and the runs'
    `identities`. A sweep says where it differs from them."""

    @property
    def baseline_name(self) -> str:
        """`baseline`, with its default resolved."""
        if self.baseline is not None:
            return self.baseline
        return "prenorm" if "prenorm" in self.variants else next(iter(self.variants))

    @property
    def lenders(self) -> dict[str, str]:
        """Maps each variant to the variant whose tuned rate it takes. One that is tuned itself takes its own."""
        if self.tuning is not None and self.tuning.protocol == "baseline":
            return dict.fromkeys(self.variants, self.baseline_name)
        borrow = self.tuning.borrow if self.tuning else {}
        return {variant: borrow.get(variant, variant) for variant in self.variants}

    @pydantic.model_validator(mode="after")
    def _check_limits(self) -> Self:
        """Counts from the lengths of the lists alone, before a single run is planned."""
        remedy = "Split the study into several."
        budgets = len(self.budgets or [None])
        cells = len(self.sizes) * budgets * len(self.horizons or [None]) * len(self.variants)
        check_limit(cells * len(self.seeds), MAX_RUNS, "runs", remedy)
        check_limit(cells, MAX_CELLS, "combinations of a size and a variant", remedy)
        if self.tuning is not None:
            tuning = self.tuning
            searches = len(tuning.sizes or self.sizes) * budgets * len(set(self.lenders.values()))
            points = len(tuning.lrs) + sum(len(values) - 1 for values in tuning.settings.values())
            check_limit(len(tuning.lrs), MAX_GRID_VALUES, "tuning.lrs", "A grid grows by itself where it must.")
            check_limit(searches * points * len(tuning.seeds), MAX_TRIALS, "trials", "Tune fewer sizes or values.")
        return self

    @pydantic.model_validator(mode="after")
    def _check_horizons(self) -> Self:
        horizons = self.horizons or []
        if horizons and self.budgets:
            raise ValueError("horizons cannot go with budgets: both give the length of the runs.")
        if horizons and self.report != "scaling":
            raise ValueError(f"horizons need `report: scaling`, since `{self.report}` compares runs of one length.")
        if len({f"{horizon:g}" for horizon in horizons}) < len(horizons):
            raise ValueError("horizons: two of them agree in their first six digits.")
        if self.tuning is not None and self.tuning.horizon not in (None, *horizons):
            raise ValueError(f"tuning.horizon must be one of the study's horizons, which are {horizons or 'none'}.")
        return self

    @pydantic.model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.tokens_per_param_range is not None:
            least, most = self.tokens_per_param_range
            if not self.budgets or least >= most:
                raise ValueError("tokens_per_param_range needs `budgets`, and two rising numbers such as [5, 80].")
        return self

    @pydantic.model_validator(mode="after")
    def _check_names(self) -> Self:
        _check_known("baseline", [self.baseline_name], self.variants)
        if self.report == "grid":
            for name in self.sizes:
                if not GRID_SIZE.fullmatch(name):
                    raise ValueError(f"`report: grid` needs size names like d45_h0.3 (per block); got '{name}'.")
        return self

    @pydantic.model_validator(mode="after")
    def _check_tuning(self) -> Self:
        tuning = self.tuning
        if tuning is None:
            return self
        borrowers = list(tuning.borrow)
        lenders = list(tuning.borrow.values())
        _check_known("tuning.sizes", tuning.sizes or [], self.sizes)
        _check_known("tuning.check_size", [tuning.check_size] if tuning.check_size else [], self.sizes)
        _check_known("tuning.borrow", borrowers + lenders, self.variants)
        if borrowers and tuning.protocol == "baseline":
            raise ValueError("tuning.borrow needs `protocol: equal`; under `baseline` all share one rate.")
        if set(borrowers) & set(lenders):
            raise ValueError("tuning.borrow: a variant that lends its rate cannot borrow one.")
        if tuning.sizes and self.budgets:
            raise ValueError("tuning.sizes cannot go with budgets: the best rate depends on both.")
        shared_seeds = sorted(set(tuning.seeds) & set(self.seeds))
        if shared_seeds:
            raise ValueError(f"tuning.seeds must differ from the reported seeds; both have {shared_seeds}.")
        return self


def _check_known(key: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"{key}: the study has no '{name}'. {suggest(name, known)}")
