"""The weights that a scheme gives its sources, averaged over tokens, as in Figure 8 of the paper."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from attnres_jax.diagnostics.trace import replay
from attnres_jax.records.files import Record
from attnres_jax.residuals.scheme import Hidden, Scheme, SourceWeights
from attnres_jax.residuals.stack import site_weights


class DepthWeights(Record):
    """Mean weights. In each row, entry 0 is the embedding's and entry n that of the n-th block, finished or not."""

    pre_attention: list[list[float]]
    """A row for each transformer block's attention."""

    pre_mlp: list[list[float]]
    """A row for each transformer block's MLP."""

    read_out: list[float]
    """The row of the read-out. It is empty if the scheme reports no weights there."""

    locality: float
    """The weight of the latest source, averaged over all sites but the first, which has only one source."""

    embedding_share: float
    """The weight of the embedding, averaged over the same sites."""


def summarize(scheme: Scheme, sources: Sequence[Float[Any, "batch time width"]]) -> DepthWeights | None:
    """Averages the depth weights of the pass that had these sources. Returns None if the scheme reports none."""

    @jax.jit
    def reported(sources: list[Hidden]) -> list[SourceWeights] | None:
        return site_weights(scheme, replay(sources), sources[0])

    sites = jax.device_get(reported(list(sources)))
    if sites is None:
        return None
    rows = _mean_weights(sites)
    sublayers = scheme.shape.sublayers
    return DepthWeights(
        pre_attention=rows[0:sublayers:2].tolist(),
        pre_mlp=rows[1:sublayers:2].tolist(),
        read_out=rows[sublayers:].ravel().tolist(),
        locality=float(np.mean([site.weights[-1].mean() for site in sites[1:]])),
        embedding_share=float(rows[1:, 0].mean()),
    )


def _mean_weights(sites: Sequence[SourceWeights]) -> Float[np.ndarray, "sites positions"]:
    """Returns a row for each site, averaged over tokens and heads. A source that the site does not read has 0."""
    latest = max(max(site.positions) for site in sites)
    table = np.zeros((len(sites), latest + 1))
    for row, site in zip(table, sites, strict=True):
        by_source = np.asarray(site.weights).reshape(len(site.positions), -1)
        row[np.asarray(site.positions)] = by_source.mean(axis=1)
    return table
