"""The decoder: an embedding, sublayers joined by a residual scheme, and a head."""

from flax import nnx
from jaxtyping import Array, Float, Int

from attnres_jax.config import ModelConfig, RunConfig
from attnres_jax.layers.attention import Attention
from attnres_jax.layers.head import Head
from attnres_jax.layers.mlp import SwiGLU
from attnres_jax.parallel.mesh import shard_batch
from attnres_jax.params import Normal, declare
from attnres_jax.residuals import registry
from attnres_jax.residuals.scheme import Hidden, StackShape
from attnres_jax.residuals.stack import Stats, run_depth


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
        self.sublayers = nnx.List(build_sublayers(model, scheme.branch_init_scale(shape)))
        self.head = Head(model.width, vocab_size)

    def hidden(self, tokens: Int[Array, "batch time"]) -> tuple[Hidden, list[Stats]]:
        """The head's input, and each sublayer's stats."""

        def branch(index: int, x: Hidden) -> tuple[Hidden, Stats]:
            output = self.sublayers[index](shard_batch(x))
            output, stats = output if isinstance(output, tuple) else (output, {})
            return shard_batch(output), stats

        embedded = shard_batch(self.embedding[...][tokens].astype(self.config.dtype))
        return run_depth(self.residual, branch, embedded, self.config.remat)

    def __call__(self, tokens: Int[Array, "batch time"]) -> Float[Array, "batch time vocab"]:
        return self.head(self.hidden(tokens)[0])

    def losses(self, batch: Int[Array, "batch time+1"]) -> tuple[Float[Array, "batch time"], list[Stats]]:
        """Next-token cross-entropy in nats."""
        hidden, stats = self.hidden(batch[:, :-1])
        return self.head.cross_entropy(shard_batch(hidden), batch[:, 1:]), stats


def build_sublayers(model: ModelConfig, init_scale: float = 1.0) -> list[nnx.Module]:
    """The backbone: a token mixer and a feed-forward sublayer per transformer block."""
    sublayers: list[nnx.Module] = []
    for _ in range(model.blocks):
        sublayers += [Attention(model, init_scale), SwiGLU(model.width, model.hidden_width, init_scale)]
    return sublayers
