"""Attention Residuals, Block and Full, with the paper's ablations as settings.

The carry is the sum of the current block's outputs, and starts as the embedding. It is sealed when the
next block begins. So no source is an empty sum, and odd or short blocks need no special case.
"""

from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import pydantic
from flax import nnx
from jaxtyping import Array, Float

from attnres_jax.base.errors import UserError
from attnres_jax.base.settings import Count, Settings
from attnres_jax.nn.norm import inverse_rms, widen
from attnres_jax.nn.params import declare
from attnres_jax.residuals.depth_attention import EXACT, Weights, score, weighted_sum
from attnres_jax.residuals.scheme import Hidden, Scheme, StackShape

PAPER_BLOCK_COUNT = 8

type Score = Float[Array, "batch time *heads"]


class FullSettings(Settings):
    # learned: a vector per site. projected: a d x d map of the normed carry. none: a scalar per source.
    query: Literal["learned", "projected", "none"] = "learned"
    activation: Literal["softmax", "sigmoid"] = "softmax"
    key_norm: bool = True
    window: Count | None = None  # Read the embedding and only this many of the latest sources.
    heads: Count = 1

    @pydantic.model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.query == "none" and not self.key_norm:
            raise ValueError("key_norm has no meaning with `query: none`, which uses no keys.")
        return self


class BlockSettings(FullSettings):
    sublayers_per_block: Count | None = None  # None: about 8 blocks, of at least 2 sublayers.


class Sealed(NamedTuple):
    value: Hidden
    key_scale: Float[Array, "batch time 1"] | None
    scores: dict[int, Score]  # By site. Learned queries ignore the input, so a source is scored once.


class BlockAttnRes(Scheme):
    settings_class: ClassVar[type[Settings]] = BlockSettings

    def __init__(self, shape: StackShape, settings: FullSettings) -> None:
        super().__init__(shape, settings)
        if shape.width % settings.heads:
            raise UserError(f"residual.heads ({settings.heads}) must divide the width ({shape.width}).")
        self.block_size = self._block_size()
        sites, width = shape.sublayers + 1, shape.width
        self.norms = shape.norms(sites)
        if settings.query == "none":
            shapes = [(self.source_count(site), settings.heads) for site in range(sites)]
            self.logits = nnx.List(declare(shape, 0.0, "query") for shape in shapes)
            return
        if settings.query == "learned":
            self.queries = declare((sites, width), 0.0, "query")
        else:
            self.projections = nnx.List(
                declare((width, width), 0.0, "query", axes=("width", "hidden")) for _ in range(sites)
            )
        if settings.key_norm:
            self.key_gains = declare((sites, width), 1.0, "gain")

    def _block_size(self) -> int:
        nearest = (self.shape.sublayers + PAPER_BLOCK_COUNT // 2) // PAPER_BLOCK_COUNT
        return self.settings.sublayers_per_block or max(nearest, 2)

    def seals(self, index: int) -> bool:
        return index % self.block_size == 0

    def reads(self, index: int, history_length: int) -> Sequence[int]:
        if self.settings.window is None:
            return range(history_length)
        sealed_in_window = self.settings.window - (0 if self.seals(index) else 1)
        return [0, *range(max(history_length - sealed_in_window, 1), history_length)]

    def source_count(self, index: int) -> int:
        return len(self._positions_read(index)) + (0 if self.seals(index) else 1)

    def mixing_flops(self) -> float:
        width, sites = self.shape.width, range(self.shape.sublayers + 1)
        products = 1 if self.settings.query == "none" else 2  # The weighted sum, and the score.
        projection = width**2 if self.settings.query == "projected" else 0
        return 2.0 * sum(products * width * self.source_count(site) + projection for site in sites)

    def seal(self, index: int, carry: Hidden) -> Sealed:
        position = index // self.block_size
        later = range(index, self.shape.sublayers + 1)
        return self._prepare(carry, [site for site in later if position in self._positions_read(site)])

    def read(self, index: int, carry: Hidden, sources: Sequence[Sealed]) -> tuple[Hidden, Weights]:
        if not self.seals(index):
            sources = [*sources, self._prepare(carry, [index])]
        weights = self.weights(index, carry, sources)
        mix = weighted_sum(weights, tuple(self._split_heads(source.value) for source in sources))
        return self.norms[index](mix.reshape(carry.shape)), weights

    def write(self, index: int, carry: Hidden, output: Hidden, memo: Weights) -> Hidden:
        return output if self.seals(index) else carry + output

    def weights(self, index: int, carry: Hidden, sources: Sequence[Sealed]) -> Weights:
        if self.settings.query == "learned":
            scores = jnp.stack([source.scores[index] for source in sources])
        elif self.settings.query == "projected":
            scores = self._projected_scores(index, carry, sources)
        else:
            tokens = self._split_heads(carry).shape[:-1]
            scores = jnp.stack([jnp.broadcast_to(row, tokens) for row in self.logits[index][...]])
        return jax.nn.sigmoid(scores) if self.settings.activation == "sigmoid" else jax.nn.softmax(scores, 0)

    def _positions_read(self, index: int) -> Sequence[int]:
        return self.reads(index, index // self.block_size + 1)

    def _split_heads(self, x: Float[Array, "rows ... d"]) -> Float[Array, "rows ... head_size"]:
        return x if self.settings.heads == 1 else x.reshape(*x.shape[:-1], self.settings.heads, -1)

    def _prepare(self, value: Hidden, sites: list[int]) -> Sealed:
        scale = inverse_rms(value, self.shape.eps) if self.settings.key_norm else None
        if self.settings.query != "learned" or not sites:
            return Sealed(value, scale, {})
        queries = self.queries[...] * self.key_gains[...] if self.settings.key_norm else self.queries[...]
        # The sites that read one source are always consecutive.
        queries = self._split_heads(queries[sites[0] : sites[-1] + 1])
        scorer = score if self.settings.heads == 1 else jax.vmap(score, in_axes=-2, out_axes=-1)
        scores = self._scaled(scorer(queries, self._split_heads(value)), scale)
        return Sealed(value, None, dict(zip(sites, jnp.unstack(scores), strict=True)))

    def _projected_scores(self, index: int, carry: Hidden, sources: Sequence[Sealed]) -> Array:
        normed = widen(carry) * inverse_rms(carry, self.shape.eps)
        query = jnp.matmul(normed, self.projections[index][...], precision=EXACT)
        if self.settings.key_norm:
            query *= self.key_gains[index]
        raw = [self._split_heads(query * source.value).sum(axis=-1) for source in sources]
        return jnp.stack([self._scaled(s, source.key_scale) for s, source in zip(raw, sources, strict=True)])

    def _scaled(self, scores: Array, key_scale: Float[Array, "batch time 1"] | None) -> Array:
        if key_scale is None:
            return scores
        return scores * (key_scale[..., 0] if self.settings.heads == 1 else key_scale)


class FullAttnRes(BlockAttnRes):
    """Every sublayer's output is a source of its own."""

    settings_class = FullSettings

    def _block_size(self) -> int:
        return 1
