"""The decoder: an embedding, sublayers joined by a residual scheme, and a head."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from attnres_jax.base.errors import UserError
from attnres_jax.config import ModelConfig, RunConfig
from attnres_jax.layers.attention import Attention
from attnres_jax.layers.head import Head
from attnres_jax.layers.kda import KDA
from attnres_jax.layers.mla import MLA
from attnres_jax.layers.mlp import SwiGLU
from attnres_jax.layers.moe import MoE
from attnres_jax.layers.sublayer import Cache, Span, Sublayer
from attnres_jax.model.pipeline import run_pipeline
from attnres_jax.model.schedule import Schedule
from attnres_jax.nn.params import Normal, declare, parameters
from attnres_jax.nn.sharding import constrain
from attnres_jax.nn.stats import Stats
from attnres_jax.residuals import registry
from attnres_jax.residuals.evaluation import run_depth
from attnres_jax.residuals.scheme import Hidden, StackShape
from attnres_jax.residuals.stack import Observer

MLA_EVERY = 4


class Decoder(nnx.Module):
    """Built with declared parameters only; `params.initialize` or `params.bind` gives them values."""

    def __init__(self, config: RunConfig, vocab_size: int) -> None:
        model = self.config = config.model
        shape = StackShape(model.width, model.sublayers, model.norm_eps)
        scheme = registry.find(config.scheme)
        self.embedding = declare(
            (vocab_size, model.width), Normal(model.embedding_scale), "embedding", axes=("vocab", "width")
        )
        self.residual = scheme(shape, config.scheme_settings)
        for path, param in parameters(self.residual).items():
            if not param.has_metadata("role"):
                raise UserError(f"The scheme '{config.scheme}' must make '{path}' with attnres_jax.declare.")
        self.sublayers = nnx.List(build_sublayers(model, scheme.branch_init_scale(shape)))
        self.head = Head(model.width, vocab_size)

    def embed(self, tokens: Int[Array, "batch time"]) -> Hidden:
        return constrain(self.embedding[...][tokens].astype(self.config.dtype), "batch", "sequence")

    def branch(self, index: int, x: Hidden) -> tuple[Hidden, Stats]:
        output, stats = self.sublayers[index](self._whole_sequences(x))
        return constrain(output, "batch", "sequence"), stats

    def hidden(
        self, tokens: Int[Array, "batch time"], schedule: Schedule | None = None, observe: Observer | None = None
    ) -> tuple[Hidden, list[Stats]]:
        """The head's input, and each sublayer's stats. With a `schedule`, the sublayers run as a pipeline."""
        embedded, remat, backend = self.embed(tokens), self.config.remat, self.config.depth_backend
        if schedule is None:
            hidden, stats = run_depth(self.residual, self.branch, embedded, remat, backend, observe)
        else:
            hidden, stats = run_pipeline(schedule, self.residual, list(self.sublayers), embedded, remat, backend)
        return constrain(hidden.astype(self.config.dtype), "batch", "sequence"), stats

    def __call__(self, tokens: Int[Array, "batch time"]) -> Float[Array, "batch time vocab"]:
        return self.head(self.hidden(tokens)[0])

    def new_caches(self, batch: int, slots: int) -> list[Cache]:
        return [sublayer.new_cache(batch, slots, self.config.dtype) for sublayer in self.sublayers]

    def decode(self, tokens: Int[Array, "batch new"], caches: list[Cache], span: Span) -> tuple[Hidden, list[Cache]]:
        """The head's input for tokens that follow those in the caches. A scheme's history needs no cache."""
        caches, is_text = list(caches), span.positions(tokens.shape[1])[..., None] >= 0

        def branch(index: int, x: Hidden) -> tuple[Hidden, Stats]:
            x = self._whole_sequences(jnp.where(is_text, x, 0))
            output, caches[index] = self.sublayers[index].decode(x, caches[index], span)
            return constrain(output, "batch", "sequence"), {}

        backend: str = self.config.depth_backend
        if tokens.shape[1] == 1 and backend != "direct":
            backend = "one_token"
        hidden, _ = run_depth(self.residual, branch, self.embed(tokens), backend=backend)
        return constrain(hidden.astype(self.config.dtype), "batch", "sequence"), caches

    def losses(
        self, batch: Int[Array, "batch time+1"], schedule: Schedule | None = None, observe: Observer | None = None
    ) -> tuple[Float[Array, "batch time"], list[Stats]]:
        """Next-token cross-entropy in nats."""
        hidden, stats = self.hidden(batch[:, :-1], schedule, observe)
        return self.head.cross_entropy(hidden, batch[:, 1:]), stats

    def _whole_sequences(self, x: Hidden) -> Hidden:
        """A sublayer's input. It is pinned before it is gathered, or the compiler would gather the scheme's history."""
        # A scheme that computes in float32 must not turn the backbone's matmuls into float32 too.
        return constrain(constrain(x.astype(self.config.dtype), "batch", "sequence"), "batch")


def build_sublayers(model: ModelConfig, init_scale: float) -> list[Sublayer]:
    """The backbone: a token mixer and a feed-forward sublayer per transformer block."""
    sublayers: list[Sublayer] = []
    for block in range(1, model.blocks + 1):
        if model.backbone == "dense":
            sublayers += [Attention(model, init_scale), SwiGLU(model.width, model.hidden_width, init_scale)]
            continue
        mixer = MLA if block % MLA_EVERY == 0 or block == model.blocks else KDA
        # The first block is dense, and as wide as the experts that a token would use.
        dense_width = (model.kimi.active_experts + 1) * model.hidden_width
        feed_forward = SwiGLU(model.width, dense_width, init_scale) if block == 1 else MoE(model, init_scale)
        sublayers += [mixer(model, init_scale), feed_forward]
    return sublayers
