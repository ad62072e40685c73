"""The mixture-of-experts (MoE) sublayer, as in Moonlight.

A router scores every expert for each token, and the token goes through its best few, as well as through one expert
that all tokens share. No token is dropped, and there is no auxiliary loss. Instead each expert has a bias on its
score, which moves after every step so as to even out the load.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from attnres_jax.base.settings import Settings
from attnres_jax.config import KimiConfig
from attnres_jax.layers.kernels.experts import ExpertWeights, choose, mix_sharded_experts
from attnres_jax.layers.mlp import SwiGLU
from attnres_jax.layers.sublayer import Choices, Rows, Sublayer, SublayerShape
from attnres_jax.nn.linear import READS, WRITES, Linear
from attnres_jax.nn.norm import widen
from attnres_jax.nn.params import Normal, declare
from attnres_jax.nn.stats import Stats

type Scores = Float[Array, "batch time experts"]


class MoE(Sublayer):
    """A feed-forward sublayer of many small MLPs, the experts, of which each token uses a few."""

    def __init__(self, shape: SublayerShape, settings: Settings) -> None:
        super().__init__(shape, settings)
        self.config = shape.model.kimi
        width = shape.width
        hidden = shape.model.hidden_width
        init_scale = shape.init_scale

        self.router = Linear(width, self.config.experts, axes=("width", None))
        self.router.weight.set_metadata(full_precision=True)
        self.bias = declare((self.config.experts,), 0.0, "state", active=0.0)
        self.gate = _matrix_per_expert(self.config, width, hidden, READS, init_scale) if shape.model.is_gated else None
        self.up = _matrix_per_expert(self.config, width, hidden, READS, init_scale)
        self.down = _matrix_per_expert(self.config, hidden, width, WRITES, init_scale)
        self.shared = SwiGLU(shape, settings, hidden)

    def __call__(self, x: Float[Array, "batch time width"]) -> tuple[Float[Array, "batch time width"], Stats]:
        """Returns the output, and the number of tokens that chose each expert as the stat `load`."""
        return self.on_rows(x, Rows())

    def on_rows(
        self, x: Float[Array, "batch time width"], rows: Rows
    ) -> tuple[Float[Array, "batch time width"], Stats]:
        """Does the same, and counts only the tokens of real rows."""
        scores = self._scores(x)
        chosen = self._choose(scores)
        is_chosen = chosen[..., None] == jnp.arange(self.config.experts)
        shares = self._shares(scores, is_chosen)

        gate = None if self.gate is None else self.gate[...]
        weights = ExpertWeights(gate, self.up[...], self.down[...], self.shape.model.activation)
        from_routed = mix_sharded_experts(x, chosen, shares, weights)
        counts = is_chosen if rows.is_real is None else is_chosen & rows.is_real[:, None, None, None]
        load = jnp.sum(counts, axis=(0, 1, 2))
        from_shared, _ = self.shared(x)
        return from_routed + from_shared, {"load": load}

    def after_update(self, stats: Stats, max_logit: float | None) -> None:
        """Raises the bias of each expert that had less than the mean load, and lowers that of each that had more."""
        load = stats["load"]
        direction = jnp.sign(load.mean() - load)
        # Only the differences between biases matter, so their mean is kept from drifting.
        self.bias[...] += self.config.balance_rate * (direction - direction.mean())

    def activations(self, context: int) -> float:
        """Counts the router's scores, and each row of an expert on its way in, inside and on its way out."""
        _, hidden, width = self.down.shape
        return 4.0 * self.config.experts + (self.config.active_experts + 1) * (3 * width + 5 * hidden)

    def choose_kernels(self, platform: str, context: int) -> Choices:
        """Names the form of the experts' matmuls."""
        _, hidden, width = self.down.shape
        return {"experts": choose(platform, width, hidden, self.shape.model.dtype)}

    def _scores(self, x: Float[Array, "batch time width"]) -> Scores:
        # Rounding could change which experts are chosen, so the router always runs in full float32.
        logits = jnp.matmul(widen(x), self.router.weight[...], precision="highest")
        return jax.nn.sigmoid(logits)

    def _choose(self, scores: Scores) -> Int[Array, "batch time active"]:
        """Returns the numbers of each token's experts. The bias steers this choice, and nothing else."""
        biased = jax.lax.stop_gradient(scores + self.bias[...])
        _, chosen = jax.lax.top_k(biased, self.config.active_experts)
        return chosen

    def _shares(
        self, scores: Scores, is_chosen: Bool[Array, "batch time active experts"]
    ) -> Float[Array, "batch time active"]:
        """Returns the weight of each chosen expert: its plain score, scaled so that they add up to `route_scale`."""
        picked = jnp.sum(scores[..., None, :] * is_chosen, axis=-1)
        return self.config.route_scale * picked / (picked.sum(axis=-1, keepdims=True) + 1e-20)


def _matrix_per_expert(
    config: KimiConfig, inputs: int, outputs: int, axes: tuple[str, str], init_scale: float
) -> nnx.Param:
    return declare(
        (config.experts, inputs, outputs),
        Normal(init_scale * inputs**-0.5),
        "matrix",
        axes=("experts", *axes),
        active=config.active_experts / config.experts,
    )
