"""What the model expects of a backbone sublayer."""

from flax import nnx
from jaxtyping import Array, Float

from attnres_jax.residuals.stack import Stats


class Sublayer(nnx.Module):
    def __call__(self, x: Float[Array, "batch time d"]) -> tuple[Float[Array, "batch time d"], Stats]:
        """The output, and stats of the batch. Across microbatches `max_*` stats combine by maximum, others add."""
        raise NotImplementedError

    def score_flops(self, context: int) -> float:
        """Forward FLOPs per token of products between activations."""
        return 0.0

    def after_update(self, stats: Stats, max_logit: float | None) -> None:
        """Changes weights by a rule other than the gradient, after each optimiser step."""
