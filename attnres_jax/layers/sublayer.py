"""What the decoder expects of a sublayer, which is one attention or feed-forward step of the backbone."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PyTree

from attnres_jax.nn.kernels import Choice
from attnres_jax.nn.params import parameters
from attnres_jax.nn.stats import Stats

# What a sublayer keeps of earlier tokens during generation. Each kind of sublayer chooses its own structure.
type Cache = PyTree[Array]
# Which rows of a batch count. The others are copies of those, and only make it split evenly.
type RealRows = Bool[Array, " batch"]
# The form in which each heavy part of a sublayer is computed, by the name of that part.
type Choices = dict[str, Choice]


class Span(NamedTuple):
    """Where new tokens lie in a cache, which has one slot per token.

    Prompts are padded on the left to one length, so that all rows of a batch write to the same slots.
    """

    start: Int[Array, ""]
    """The slot of the first new token."""

    padding: Int[Array, " batch"]
    """For each row, the number of slots before its text begins."""

    def positions(self, count: int) -> Int[Array, "batch count"]:
        """Returns the positions of `count` new tokens in each row's own text. They are negative in its padding."""
        slots = self.start + jnp.arange(count)
        return slots - self.padding[:, None]


class Sublayer(nnx.Module):
    """A function from hidden states to hidden states. It has no input norm and no skip: the residual scheme does both.

    A subclass must implement `__call__`. The other defaults suit a sublayer that treats each token on its own.
    Attention takes `AttentionInputs` as well as one array. The depth loop hands those to no other sublayer.
    """

    def __call__(self, x: Any) -> tuple[Float[Array, "batch time width"], Stats]:
        """Returns the output for whole sequences, and stats of the batch.

        When a batch is taken in parts, a stat whose name starts with `max_` is joined by maximum, and any other by sum.
        """
        raise NotImplementedError

    def on_rows(self, x: Any, is_real: RealRows | None) -> tuple[Float[Array, "batch time width"], Stats]:
        """Does the same for a batch that may be padded. A stat that is a sum must leave the padding out."""
        return self(x)

    def new_cache(self, batch: int, slots: int, dtype: DTypeLike) -> Cache:
        """Returns an empty cache for `batch` rows of up to `slots` tokens, whose activations have this dtype."""
        return None

    def new_split_cache(self, batch: int, slots: int, dtype: DTypeLike) -> Cache:
        """Does the same for attention that will be given `AttentionInputs`."""
        return self.new_cache(batch, slots, dtype)

    def decode(self, x: Any, cache: Cache, span: Span) -> tuple[Float[Array, "batch new width"], Cache]:
        """Continues sequences whose earlier tokens are in the cache.

        Args:
            x: The input for the new tokens. It is zero in the padding.
            cache: What `new_cache` or the last call returned.
            span: Where the new tokens lie in the cache.

        Returns:
            What `__call__` would give for the new tokens on the whole text, and the cache with them added.
        """
        output, _ = self(x)
        return output, cache

    def score_flops(self, context: int) -> float:
        """Returns the forward FLOPs per token of products between activations, which no count of weights reveals."""
        return 0.0

    def split_flops(self) -> float:
        """Returns the forward FLOPs per token that `AttentionInputs` cost beyond one input."""
        return 0.0

    def activations(self, context: int) -> float:
        """Estimates how many numbers of the activations' dtype it holds for each token, up to its backward pass."""
        matrices = [param for param in parameters(self).values() if param.role == "matrix" and len(param.shape) >= 2]
        return 2.0 * sum(param.active * math.prod(param.shape) / param.shape[-2] for param in matrices)

    def choose_kernels(self, platform: str, context: int) -> Choices:
        """Returns the forms that a training pass takes on a platform, for the run's record and its warnings."""
        return {}

    def after_update(self, stats: Stats, max_logit: float | None) -> None:
        """Changes the sublayer's weights in place after each optimizer step, by a rule other than the gradient.

        Args:
            stats: What `__call__` reported on that step's batch.
            max_logit: The largest attention logit that QK-Clip allows, or None if the run does not use QK-Clip.
        """
