"""The sections `data` and `train`: which text a run sees, and how much of it."""

import re
from typing import Annotated, Self

import pydantic
from pydantic import Field

from attnres_jax.base.settings import Count, Mark, Positive, Settings

Location = Annotated[str, Field(min_length=1)]

# The name of the built-in corpus.
STDLIB = "stdlib"
# The ways to give a run's length. Exactly one of them is set.
BUDGET_KEYS = ("steps", "tokens", "tokens_per_param", "flops")
MAX_EVAL_CORPORA = 1000
MAX_MIXED_CORPORA = 100
_MOST_WEIGHT_RATIO = 1_000_000


class DataConfig(Settings):
    """The text that a run trains and is evaluated on."""

    corpus: Annotated[Location, Mark.RESOLVED_IN_IDENTITY] = STDLIB
    """`stdlib` (the source of Python's standard library), a token store, or a file, folder or glob of documents:
    text, JSON, CSV, Parquet or Arrow. See [data](../guides/data.md)."""

    mixture: Annotated[dict[Location, Positive], Mark.RESOLVED_IN_IDENTITY] = Field(default_factory=dict)
    """In place of `corpus`, several corpora with their weights. See [mixtures](../guides/data.md#mixtures)."""

    mask_documents: bool = False
    """Whether a token sees only its own document. A separator counts as the start of the document after it."""

    context: Count = 64
    """Tokens in a sequence."""

    eval_tokens: Count = 131_072
    """The most validation tokens that a validation loss is taken over. In a mixture it holds for each corpus."""

    eval_corpora: Annotated[dict[str, Location], Mark.OUTSIDE_IDENTITY] = Field(default_factory=dict)
    """Further corpora by name, on whose validation splits the run is also scored. See
    [further validation sets](../guides/data.md#further-validation-sets)."""

    @property
    def weights(self) -> dict[str, float]:
        """The weight of each corpus that the run trains on, be it one or a mixture."""
        return self.mixture or {self.corpus: 1.0}

    @pydantic.model_validator(mode="after")
    def _check_mixture(self) -> Self:
        if self.mixture and self.corpus != STDLIB:
            raise ValueError("set either corpus or mixture, not both.")
        if len(self.mixture) > MAX_MIXED_CORPORA:
            raise ValueError(f"a mixture may have at most {MAX_MIXED_CORPORA} corpora, got {len(self.mixture)}.")
        if max(self.weights.values()) > _MOST_WEIGHT_RATIO * min(self.weights.values()):
            raise ValueError(f"one weight of the mixture is over {_MOST_WEIGHT_RATIO:,} times another.")
        return self

    @pydantic.model_validator(mode="after")
    def _check_evaluation(self) -> Self:
        if self.eval_tokens < self.context:
            raise ValueError(f"eval_tokens ({self.eval_tokens}) must be at least context ({self.context}).")
        return self

    @pydantic.field_validator("eval_corpora")
    @classmethod
    def _check_names(cls, corpora: dict[str, str]) -> dict[str, str]:
        if len(corpora) > MAX_EVAL_CORPORA:
            raise ValueError(f"there may be at most {MAX_EVAL_CORPORA} of them, got {len(corpora)}.")
        for name in corpora:
            # A name becomes part of dotted keys, of columns and of trackers' tags.
            if not re.fullmatch(r"\w[\w-]{0,49}", name):
                raise ValueError(f"a name must be up to 50 letters, digits, '_' and '-', got {name[:60]!r}.")
        return corpora


class TrainConfig(Settings):
    """How much a run trains, and from where it starts."""

    batch: Count = 16
    """Sequences in a step, over all devices."""

    steps: Annotated[Count | None, Mark.RESOLVED_IN_IDENTITY] = None
    """The run's length in updates. Set exactly one of `steps`, `tokens`, `tokens_per_param` and `flops`. A later
    layer's choice replaces an earlier one's."""

    tokens: Annotated[Count | None, Mark.RESOLVED_IN_IDENTITY] = None
    """The run's length in tokens."""

    tokens_per_param: Annotated[Positive | None, Mark.RESOLVED_IN_IDENTITY] = None
    """The run's length in tokens per activated parameter of the backbone."""

    flops: Annotated[Positive | None, Mark.RESOLVED_IN_IDENTITY] = None
    """The run's length in FLOPs, without those of the residual scheme."""

    accumulate: Annotated[Count, Mark.OUTSIDE_IDENTITY] = 1
    """A step takes its batch in this many parts, which saves memory. If it is not set, an accelerator takes as many
    [as it needs](../guides/sharding.md#the-layout-of-a-run)."""

    gather_once: Annotated[bool | None, Mark.OUTSIDE_IDENTITY] = None
    """Whether split weights are gathered once for a whole step, and not each time that they are used. That saves
    traffic and costs memory. By default they are, [where they fit](../guides/sharding.md#the-layout-of-a-run)."""

    init_from: Annotated[Location | None, Mark.RESOLVED_IN_IDENTITY] = None
    """The folder of a finished run or study whose weights to start from. See
    [mid-training](../guides/studies.md#mid-training)."""

    @pydantic.model_validator(mode="after")
    def _check_budget(self) -> Self:
        given = [key for key in BUDGET_KEYS if getattr(self, key) is not None]
        if len(given) != 1:
            raise ValueError(f"set exactly one of {', '.join(BUDGET_KEYS)}; got {given or 'none'}.")
        if self.accumulate > self.batch:
            raise ValueError(f"accumulate ({self.accumulate}) must not exceed batch ({self.batch}).")
        return self
