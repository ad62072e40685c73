"""Attention Residuals (AttnRes), Block and Full, with the paper's ablations as settings.

Each site reads a softmax mixture of its sources instead of their sum; depth_attention.py has the formula. The
sublayers form blocks of S, and the sources are the embedding, the sum of each finished block's outputs, and the
current block's sum so far. Full AttnRes is the case S = 1. With S = 2 and the outputs y0, y1, ...:

    site   history                        carry      sources
    0      [embedding]                    (sealed)   embedding
    1      [embedding]                    y0         embedding, y0
    2      [embedding, y0 + y1]           (sealed)   embedding, y0 + y1
    3      [embedding, y0 + y1]           y2         embedding, y0 + y1, y2

The carry starts as the embedding, and is sealed when the next block begins. So no source is an empty sum, and a block
of odd length or a short last block needs no special case.

The paper's ablations and `split_queries` always run the code below. The rest may take the faster route of two_phase/ to
the same function.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from flax import nnx
from jaxtyping import Array, Float

from attnres_jax.base.errors import UserError
from attnres_jax.base.settings import Count, Positive, Settings
from attnres_jax.nn.norm import inverse_rms, widen
from attnres_jax.nn.params import declare
from attnres_jax.residuals.depth_attention import EXACT, depth_softmax, score, weighted_sum
from attnres_jax.residuals.scheme import AttentionInputs, Hidden, Scheme, SourceWeights, StackShape, SublayerInput

PAPER_BLOCK_COUNT = 8

# The axis of heads is there only if there are several.
type Score = Float[Array, "batch time *heads"]
type BySource = Float[Array, "sources batch time *heads"]
type KeyScale = Float[Array, "batch time 1"]


class FullSettings(Settings):
    """The settings of Full AttnRes. The defaults are the paper's method, and each other value is an ablation or a
    later form."""

    query: Literal["learned", "projected", "none"] = "learned"
    """Where the scores come from. `learned` is a vector for each site. `projected` is a d x d map of the normed latest
    source. `none` has no query and no keys, and learns a score for each site and source. All start at 0."""

    activation: Literal["softmax", "sigmoid"] = "softmax"
    """What turns scores into weights. The weights of `sigmoid` are not renormalised."""

    key_norm: bool = True
    """Whether a source passes through an RMSNorm before it is scored."""

    window: Count | None = None
    """A site reads the embedding and only this many of the latest sources. By default it reads them all."""

    heads: Count = 1
    """The channels form this many groups, each with a softmax of its own. The keys are normed as a whole."""

    value_norm: bool = False
    """Whether each source is divided by its RMS before it is mixed, as in Inkling 2. The keys then have no gain."""

    score_scale: bool | Positive = False
    """A factor on the scores. `true` is one over the root of the key's width, as in Inkling 2."""

    split_queries: bool | Annotated[list[bool], pydantic.Field(min_length=1)] = False
    """Whether a mixer's queries, keys and values each read a mixture of their own, as in Inkling 2. A list says so
    for each transformer block, and repeats."""

    key_share: Annotated[float, pydantic.Field(gt=0, le=1)] = 1.0
    """A key is this share of a source's channels, the last ones, normed after slicing (arXiv 2607.09694). It is
    rounded to whole channels."""

    @pydantic.model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.query == "none" and not self.key_norm:
            raise ValueError("key_norm has no meaning with `query: none`, which uses no keys.")
        if self.value_norm and not self.key_norm:
            raise ValueError("value_norm needs key_norm, as the normed source is the key too.")
        if self.query != "learned" and (self.score_scale or self.split_queries or self.key_share < 1):
            raise ValueError("score_scale, split_queries and key_share need `query: learned`.")
        if self.heads > 1 and self.key_share < 1:
            raise ValueError("key_share cannot go with heads, each of which needs its own channels as its key.")
        return self


class BlockSettings(FullSettings):
    """The settings of Block AttnRes, which are those of Full and the size of a block."""

    sublayers_per_block: Count | None = None
    """The size S of a block, in sublayers and not in transformer blocks. The default gives about 8 blocks, as in the
    paper, and is at least 2."""


class Sealed(NamedTuple):
    """A source, together with the work on it that would be the same at every site that reads it."""

    value: Hidden
    """The embedding, or a sum of outputs. Under `value_norm` it is normed."""

    key_scale: KeyScale | None
    """One over the RMS of its key. It is None if keys are not normed, or if `value` or `scores` includes it."""

    scores: dict[int, Score]
    """Its score for each row of `queries` that reads it. Only learned queries, which ignore the input, allow this."""


class BlockAttnRes(Scheme):
    """Attention over the embedding and the sums of blocks of sublayers. Its memo is the depth weights.

    Examples:
        A subclass with one more setting:

        >>> from attnres_jax import BlockAttnRes, BlockSettings, StackShape
        >>> class DampedSettings(BlockSettings):
        ...     damping: float = 0.5
        >>> class Damped(BlockAttnRes):
        ...     settings_class = DampedSettings
        ...
        ...     def write(self, index, carry, output, memo):
        ...         return super().write(index, carry, self.settings.damping * output, memo)
        >>> scheme = Damped(StackShape(width=8, sublayers=6, eps=1e-6), DampedSettings(sublayers_per_block=3))
        >>> [site for site in range(6) if scheme.seals(site)]
        [0, 3]

    References:
        Kimi Team, "Attention Residuals", arXiv 2603.15031.
    """

    settings_class: ClassVar[type[Settings]] = BlockSettings
    tunable: ClassVar[Mapping[str, tuple[Any, ...]]] = {"optimizer.queries.lr_scale": (0.1, 1.0, 10.0)}

    def __init__(self, shape: StackShape, settings: FullSettings) -> None:
        super().__init__(shape, settings)
        if shape.width % settings.heads:
            raise UserError(f"residual.heads ({settings.heads}) must divide the width ({shape.width}).")
        self.block_size = self._block_size()
        sites = shape.sublayers + 1
        self.key_width = max(round(settings.key_share * shape.width), 1)
        self.score_scale = self.key_width**-0.5 if settings.score_scale is True else float(settings.score_scale or 1)
        # Each site has a row of queries and norms. One with split queries has two more, for its key and its value.
        pattern = settings.split_queries if isinstance(settings.split_queries, list) else [settings.split_queries]
        self.split_sites = tuple(site for site in range(0, shape.sublayers, 2) if pattern[site // 2 % len(pattern)])
        rows = sites + 2 * len(self.split_sites)
        self.norms = shape.norms(rows)

        # Zero scores weigh all sources alike, so after the norm the model starts as PreNorm's function.
        if settings.query == "learned":
            self.queries = declare((rows, self.key_width), 0.0, "query", fan_in=self.key_width * self.score_scale)
        elif settings.query == "projected":
            square = (shape.width, shape.width)
            axes = ("width", "hidden")
            # The product with the carry sums over the width, and so does the query's with a key.
            fan_in = shape.width**2
            self.projections = nnx.List(declare(square, 0.0, "query", axes=axes, fan_in=fan_in) for _ in range(sites))
        else:
            counts = [self.source_count(site) for site in range(sites)]
            self.logits = nnx.List(declare((count, settings.heads), 0.0, "query", fan_in=1) for count in counts)
        self.has_key_gains = settings.query != "none" and settings.key_norm and not settings.value_norm
        if self.has_key_gains:
            self.key_gains = declare((rows, self.key_width), 1.0, "gain")

    def rows_of(self, index: int) -> list[int]:
        """Returns a site's rows of `queries` and `norms`: its own, or those of its query, its key and its value."""
        if index not in self.split_sites:
            return [index]
        of_key = self.shape.sublayers + 1 + 2 * self.split_sites.index(index)
        return [index, of_key, of_key + 1]

    def folded_queries(self) -> Float[Array, "rows key_width"]:
        """Returns the learned queries, times the keys' gains and the scores' factor."""
        queries = self.queries[...] * self.score_scale
        return queries * self.key_gains[...] if self.has_key_gains else queries

    def seals(self, index: int) -> bool:
        """Tells whether a block begins here. The carry is then the finished block before it, or the embedding."""
        return index % self.block_size == 0

    def seal(self, index: int, carry: Hidden) -> Sealed:
        """Scores a finished block for all the sites that will read it, in one product."""
        position = index // self.block_size
        later_sites = range(index, self.shape.sublayers + 1)
        readers = [site for site in later_sites if position in self._positions_read(site)]
        return self._prepare(carry, readers)

    def reads(self, index: int, history_length: int) -> Sequence[int]:
        """Returns the whole history, or with a window the embedding and the latest entries."""
        if self.settings.window is None:
            return range(history_length)
        # Inside a block, its sum so far takes one of the window's places.
        sealed_in_window = self.settings.window if self.seals(index) else self.settings.window - 1
        oldest = max(history_length - sealed_in_window, 1)
        return [0, *range(oldest, history_length)]

    def read(self, index: int, carry: Hidden, sources: Sequence[Sealed]) -> tuple[SublayerInput, BySource]:
        """Returns the normed mixture of the sources, and the weights that made it, or else the value's of three."""
        if not self.seals(index):
            partial_sum = self._prepare(carry, [index])
            sources = [*sources, partial_sum]
        values = tuple(self._split_heads(source.value) for source in sources)
        inputs = []
        for row in self.rows_of(index):
            weights = self.weights(row, carry, sources)
            mix = weighted_sum(weights, values).reshape(carry.shape)
            inputs.append(self.norms[row](mix))
        return (inputs[0] if len(inputs) == 1 else AttentionInputs(*inputs)), weights

    def write(self, index: int, carry: Hidden, output: Hidden, memo: BySource) -> Hidden:
        """Adds the output to its block's sum, which starts anew with the block's first sublayer."""
        if self.seals(index):
            return output
        return carry + output

    def weights(self, index: int, carry: Hidden, sources: Sequence[Sealed]) -> BySource:
        """Returns the depth weights of one site. Inside a block, `sources` must end with the block's sum so far."""
        if self.settings.query == "learned":
            scores = jnp.stack([source.scores[index] for source in sources])
        elif self.settings.query == "projected":
            scores = self._projected_scores(index, carry, sources)
        else:
            scores = self._fixed_scores(index, carry)
        if self.settings.activation == "sigmoid":
            return jax.nn.sigmoid(scores)
        return depth_softmax(scores)

    def report_weights(self, index: int, memo: Any) -> SourceWeights | None:
        """Returns the memo with the block behind each source, unless a subclass has made the memo something else."""
        blocks = list(self._positions_read(index))
        if not self.seals(index):
            current_block = index // self.block_size + 1
            blocks.append(current_block)
        if not isinstance(memo, jax.Array) or memo.ndim < 3 or len(memo) != len(blocks):
            return None
        return SourceWeights(memo, blocks)

    def source_count(self, index: int) -> int:
        """Returns how many sources a site mixes, counting its block's sum so far."""
        from_history = len(self._positions_read(index))
        return from_history if self.seals(index) else from_history + 1

    def mixing_flops(self) -> float:
        """Counts each source's score and its term of the weighted sum, and the projection of a query."""
        width = self.shape.width
        per_source = width if self.settings.query == "none" else width + self.key_width
        multiply_adds = 0
        for site in range(self.shape.sublayers + 1):
            multiply_adds += len(self.rows_of(site)) * per_source * self.source_count(site)
            if self.settings.query == "projected":
                multiply_adds += width**2
        return 2.0 * multiply_adds

    def _block_size(self) -> int:
        if self.settings.sublayers_per_block is not None:
            return self.settings.sublayers_per_block
        # This rounds halves up. A size of 1 would be Full AttnRes.
        nearest = (self.shape.sublayers + PAPER_BLOCK_COUNT // 2) // PAPER_BLOCK_COUNT
        return max(nearest, 2)

    def _positions_read(self, index: int) -> Sequence[int]:
        """Returns what `reads` will answer at a site, before the loop gets there."""
        history_length = index // self.block_size + 1
        return self.reads(index, history_length)

    def _prepare(self, value: Hidden, sites: list[int]) -> Sealed:
        """Makes `value` a source for `sites`."""
        key = value[..., -self.key_width :]
        key_scale = inverse_rms(key, self.shape.eps) if self.settings.key_norm else None
        if self.settings.value_norm:
            value = (value * inverse_rms(value, self.shape.eps)).astype(value.dtype)
        if self.settings.query != "learned" or not sites:
            return Sealed(value, None if self.settings.value_norm else key_scale, scores={})

        rows = [row for site in sites for row in self.rows_of(site)]
        queries = self._split_heads(self.folded_queries()[np.array(rows)])
        score_by_head = score if self.settings.heads == 1 else jax.vmap(score, in_axes=-2, out_axes=-1)
        raw_scores = score_by_head(queries, self._split_heads(key))
        scores = jnp.unstack(self._scaled(raw_scores, key_scale))
        return Sealed(value, key_scale=None, scores=dict(zip(rows, scores, strict=True)))

    def _projected_scores(self, index: int, carry: Hidden, sources: Sequence[Sealed]) -> BySource:
        """Scores the sources with a query that each token computes from its carry."""
        normed = widen(carry) * inverse_rms(carry, self.shape.eps)
        query = jnp.matmul(normed, self.projections[index][...], precision=EXACT)
        if self.has_key_gains:
            query = query * self.key_gains[index]
        raw_scores = [self._split_heads(query * source.value).sum(axis=-1) for source in sources]
        scores = [self._scaled(raw, source.key_scale) for raw, source in zip(raw_scores, sources, strict=True)]
        return jnp.stack(scores)

    def _fixed_scores(self, index: int, carry: Hidden) -> BySource:
        """Gives every token the same learned scores."""
        score_shape = self._split_heads(carry).shape[:-1]
        return jnp.stack([jnp.broadcast_to(by_head, score_shape) for by_head in self.logits[index][...]])

    def _scaled(self, scores: Array, key_scale: KeyScale | None) -> Array:
        """Turns products with a raw source into products with its normed key."""
        if key_scale is None:
            return scores
        if self.settings.heads == 1:
            return scores * key_scale[..., 0]
        return scores * key_scale

    def _split_heads(self, x: Float[Array, "... d"]) -> Float[Array, "... head_size"]:
        """Splits the channels into `[heads, head_size]`. One head needs no axis."""
        if self.settings.heads == 1:
            return x
        return x.reshape(*x.shape[:-1], self.settings.heads, -1)


class FullAttnRes(BlockAttnRes):
    """Attention over the embedding and every earlier sublayer's output, which is Block AttnRes with blocks of one.

    References:
        Kimi Team, "Attention Residuals", arXiv 2603.15031.
    """

    settings_class = FullSettings

    def _block_size(self) -> int:
        return 1
