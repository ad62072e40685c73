"""The settings of a study file.

The string under each field is its documentation: `make docs` writes the table in docs/settings.md from it.
"""

from collections.abc import Collection, Iterable
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from attnres_jax.base.errors import suggest
from attnres_jax.base.settings import Count, Positive, Seed, Settings
from attnres_jax.config import Label
from attnres_jax.records.fairness import Mismatch
from attnres_jax.records.study import GRID_SIZE, ReportKind


def _distinct(items: list[Any]) -> list[Any]:
    for item in items:
        if items.count(item) > 1:
            raise ValueError(f"{item!r} is listed twice.")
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


Jobs = Annotated[Count | Literal["auto"], pydantic.BeforeValidator(_check_jobs)]
Layers = Annotated[dict[Label, dict[str, Any]], pydantic.BeforeValidator(as_named_layers), Field(min_length=1)]
Seeds = Annotated[list[Seed], pydantic.AfterValidator(_distinct), Field(min_length=1)]
Numbers = Annotated[list[Positive], pydantic.AfterValidator(_distinct)]


class TuningConfig(Settings):
    """How a study chooses its learning rates, by trials that are kept apart from its reported runs."""

    protocol: Literal["baseline", "equal"]
    """`baseline` tunes the baseline and gives its rate to every variant, as the paper does. `equal` tunes every
    variant on the same grid."""

    lrs: Annotated[Numbers, Field(min_length=3)]
    """The grid of rates to try, three or more. While a best rate lies on an edge, the grid grows there by one step,
    for all variants of that size."""

    seeds: Seeds = Field(default_factory=lambda: [1000])
    """The seeds of the trials. They must differ from the seeds of the reported runs."""

    sizes: Annotated[list[Label], Field(min_length=2)] | None = None
    """Two or more sizes to tune, by default all. The others get their rate from a power law in the parameter count.
    It cannot go with `budgets`."""

    max_extensions: Annotated[int, Field(ge=0)] = 3
    """How often the grid may grow. A best rate that is still on the edge gives a warning."""

    borrow: dict[Label, Label] = Field(default_factory=dict)
    """Under `equal`, maps a variant that is not tuned to the variant whose rate it takes."""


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

    seeds: Seeds = Field(default_factory=lambda: [0])
    """The seeds of the reported runs."""

    baseline: Label | None = None
    """The variant that the others are compared with. By default it is `prenorm`, or else the first variant."""

    budgets: Annotated[Numbers, Field(min_length=1)] | None = None
    """Training budgets in FLOPs. They make an isoFLOP grid, in which each size is trained at each budget."""

    tuning: TuningConfig | None = None
    """How the learning rates are [tuned](studies.md#tuning-the-learning-rate). By default they are not."""

    allow_mismatch: list[Mismatch] = Field(default_factory=list)
    """The fields in which [compared runs](statistics.md#fair-comparison) may differ."""

    report: ReportKind = "scaling"
    """`scaling` fits scaling laws. `ablation`, `block_size` and `grid` compare losses and fit nothing. `grid` needs
    size names like `d45_h0.3`, which give the width and the heads, each per block."""

    jobs: Jobs = 1
    """How many runs a sweep trains at a time on this machine, or `auto`. It changes no result, and `--jobs` wins."""

    @property
    def baseline_name(self) -> str:
        """`baseline`, with its default resolved."""
        if self.baseline is not None:
            return self.baseline
        return "prenorm" if "prenorm" in self.variants else next(iter(self.variants))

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
