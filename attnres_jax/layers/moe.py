"""A dropless mixture of experts with a shared expert and bias balancing, as in Moonlight."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from attnres_jax.config import ModelConfig
from attnres_jax.layers.experts import ExpertWeights, mix_sharded_experts
from attnres_jax.layers.mlp import SwiGLU
from attnres_jax.layers.sublayer import Sublayer
from attnres_jax.nn.linear import READS, WRITES, Linear
from attnres_jax.nn.norm import widen
from attnres_jax.nn.params import Normal, declare
from attnres_jax.nn.stats import Stats


class MoE(Sublayer):
    def __init__(self, config: ModelConfig, init_scale: float = 1.0) -> None:
        kimi = self.config = config.kimi
        width, hidden = config.width, config.hidden_width

        def stacked(inputs: int, outputs: int, axes: tuple[str, str]) -> nnx.Param:
            init, share = Normal(init_scale * inputs**-0.5), kimi.active_experts / kimi.experts
            return declare((kimi.experts, inputs, outputs), init, "matrix", axes=("experts", *axes), active=share)

        self.router = Linear(width, kimi.experts, ("width", None))
        self.bias = declare((kimi.experts,), 0.0, "state", active=0.0)
        self.gate, self.up = stacked(width, hidden, READS), stacked(width, hidden, READS)
        self.down = stacked(hidden, width, WRITES)
        self.shared = SwiGLU(width, hidden, init_scale)

    def __call__(self, x: Float[Array, "batch time d"]) -> tuple[Float[Array, "batch time d"], Stats]:
        scores = jax.nn.sigmoid(jnp.matmul(widen(x), self.router.weight[...], precision="highest"))
        # The bias steers the choice alone; the shares come from the plain scores.
        _, chosen = jax.lax.top_k(jax.lax.stop_gradient(scores + self.bias[...]), self.config.active_experts)
        is_chosen = chosen[..., None] == jnp.arange(self.config.experts)
        picked = jnp.sum(scores[..., None, :] * is_chosen, axis=-1)
        shares = self.config.route_scale * picked / (picked.sum(axis=-1, keepdims=True) + 1e-20)
        weights = ExpertWeights(*(matrices[...].astype(x.dtype) for matrices in (self.gate, self.up, self.down)))
        routed = mix_sharded_experts(x, chosen, shares, weights)
        load = jnp.sum(is_chosen, axis=(0, 1, 2))
        return routed + self.shared(x)[0], {"load": load}

    def after_update(self, stats: Stats, max_logit: float | None) -> None:
        direction = jnp.sign(stats["load"].mean() - stats["load"])
        self.bias[...] += self.config.balance_rate * (direction - direction.mean())
