"""Delta Attention Residuals (Luo, Cai and Hu, 2026): attention over depth, added to PreNorm's sum.

The sources v_i are the embedding and each earlier output, as in Full AttnRes, and PreNorm's state h is their sum. A
site with the query w reads

    h + sum_i weight_i * v_i  =  sum_i (1 + weight_i) * v_i        where weight = softmax_i(w . Norm(v_i)).

We compute the right-hand side, so the carry is only the latest output, and a pipeline need not send h too. The first
sublayer and the read-out take no attention: they read h.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from attnres_jax.base.settings import Settings
from attnres_jax.nn.fusion import unfused
from attnres_jax.nn.norm import inverse_rms, widen
from attnres_jax.nn.params import declare
from attnres_jax.residuals.depth_attention import depth_softmax, score, weighted_sum
from attnres_jax.residuals.scheme import Hidden, Scheme, SourceWeights, StackShape

type BySource = Float[Array, "sources batch time"]


class Source(NamedTuple):
    """The embedding or a sublayer's output, with the work on it that later sites would repeat."""

    value: Hidden

    scores: dict[int, Float[Array, "batch time"]]
    """Its score at each site that attends to it."""


class Delta(Scheme):
    """PreNorm whose sublayers also read a softmax mixture of all earlier outputs. Its memo is the depth weights.

    References:
        Luo, Cai and Hu, "Delta Attention Residuals", 2026.
    """

    tunable: ClassVar[Mapping[str, tuple[Any, ...]]] = {"optimizer.queries.lr_scale": (0.1, 1.0, 10.0)}

    def __init__(self, shape: StackShape, settings: Settings) -> None:
        super().__init__(shape, settings)
        self.norms = shape.norms(shape.sublayers + 1)
        # Row i belongs to site i + 1. Equal weights only rescale h, so the model starts as PreNorm's function.
        self.queries = declare((shape.sublayers - 1, shape.width), 0.0, "query")
        self.key_gains = declare((shape.sublayers - 1, shape.width), 1.0, "gain")

    def mixing_flops(self) -> float:
        """Counts each source's score and its term of the weighted sum, at each site that attends."""
        sources = sum(site + 1 for site in range(1, self.shape.sublayers))
        return 2.0 * 2 * self.shape.width * sources

    def seals(self, index: int) -> bool:
        return True

    def seal(self, index: int, carry: Hidden) -> Source:
        """Scores a source for all the sites that will attend to it, in one product."""
        readers = range(max(index, 1), self.shape.sublayers)
        if not readers:
            return Source(carry, scores={})
        queries = self.queries[...] * self.key_gains[...]
        raw_scores = score(queries[readers.start - 1 :], carry)
        scores = raw_scores * inverse_rms(carry, self.shape.eps)[..., 0]
        return Source(carry, scores=dict(zip(readers, jnp.unstack(scores), strict=True)))

    def read(self, index: int, carry: Hidden, sources: Sequence[Source]) -> tuple[Hidden, BySource]:
        """Returns the normed sum of the state and the mixture, and the weights of that mixture."""
        if index == 0:
            # A mixture of the embedding alone would only double it, which the norm undoes.
            return self.norms[0](carry), jnp.ones((1, *carry.shape[:-1]))
        weights = depth_softmax(jnp.stack([source.scores[index] for source in sources]))
        mix = weighted_sum(1 + weights, tuple(source.value for source in sources))
        return self.norms[index](mix), weights

    def write(self, index: int, carry: Hidden, output: Hidden, memo: BySource) -> Hidden:
        """Keeps the output, which the next site seals."""
        return unfused(output)

    def read_out(self, carry: Hidden, sources: Sequence[Source]) -> Hidden:
        total = jnp.asarray(sum(widen(source.value) for source in sources))
        return self.norms[self.shape.sublayers](total).astype(carry.dtype)

    def report_weights(self, index: int, memo: BySource) -> SourceWeights:
        """Returns the weights of the mixture, without the 1 that each source has in the state."""
        return SourceWeights(memo, range(index + 1))
