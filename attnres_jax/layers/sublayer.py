"""What the model expects of a backbone sublayer."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PyTree

from attnres_jax.nn.stats import Stats

type Cache = PyTree[Array]


class Span(NamedTuple):
    """Where new tokens lie in a cache. Prompts are padded on the left, so that all rows write to the same slots."""

    start: Int[Array, ""]
    padding: Int[Array, " batch"]

    def positions(self, count: int) -> Int[Array, "batch count"]:
        """In each row's own text; negative in its padding."""
        return self.start + jnp.arange(count) - self.padding[:, None]


class Sublayer(nnx.Module):
    def __call__(self, x: Float[Array, "batch time d"]) -> tuple[Float[Array, "batch time d"], Stats]:
        """The output, and stats of the batch. Across microbatches `max_*` stats combine by maximum, others add."""
        raise NotImplementedError

    def new_cache(self, batch: int, slots: int, dtype: Any) -> Cache:
        """What `decode` keeps of earlier tokens."""
        return None

    def decode(
        self, x: Float[Array, "batch new d"], cache: Cache, span: Span
    ) -> tuple[Float[Array, "batch new d"], Cache]:
        """The output for tokens that follow those in the cache. `x` is zero in the padding."""
        return self(x)[0], cache

    def score_flops(self, context: int) -> float:
        """Forward FLOPs per token of products between activations."""
        return 0.0

    def after_update(self, stats: Stats, max_logit: float | None) -> None:
        """Changes weights by a rule other than the gradient, after each optimiser step."""
