"""How much a model needs each sublayer, measured as its loss without that sublayer's output."""

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from attnres_jax.model.decoder import Decoder
from attnres_jax.nn.params import Weights, bind
from attnres_jax.nn.stats import Stats
from attnres_jax.residuals.dispatch import run_depth
from attnres_jax.residuals.scheme import Hidden, SublayerInput

ROWS_PER_PASS = 8
_NO_SUBLAYER = -1


def losses_without_each_sublayer(
    model: Decoder, weights: Weights, rows: Int[np.ndarray, "rows tokens"]
) -> tuple[float, list[float]]:
    """Measures the mean loss per token on `rows`, each of which holds one token more than it predicts.

    Returns:
        The loss of the whole model, and the loss with each sublayer's output set to zero in turn.
    """

    # As `dropped` is an argument, one compiled program serves all sublayers.
    @jax.jit
    def summed_loss(weights: Weights, batch: Int[Array, "batch tokens"], dropped: Int[Array, ""]) -> Float[Array, ""]:
        bound = bind(model, weights)

        def branch(index: int, x: SublayerInput) -> tuple[Hidden, Stats]:
            output, _ = bound.branch(index, x)
            is_kept = index != dropped
            return output * is_kept, {}

        hidden, _ = run_depth(bound.residual, branch, bound.embed(batch[:, :-1]))
        return bound.head.cross_entropy(hidden, batch[:, 1:]).sum()

    batches = [rows[start : start + ROWS_PER_PASS] for start in range(0, len(rows), ROWS_PER_PASS)]

    def loss_without(dropped: int) -> float:
        total = sum(float(summed_loss(weights, batch, dropped)) for batch in batches)
        return total / rows[:, 1:].size

    return loss_without(_NO_SUBLAYER), [loss_without(index) for index in range(len(model.sublayers))]
