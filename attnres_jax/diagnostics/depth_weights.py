"""The weights that AttnRes gives its sources, averaged over tokens, as in Figure 8 of the paper."""

import numpy as np

from attnres_jax.base.arithmetic import ceil_div
from attnres_jax.diagnostics.trace import Trace
from attnres_jax.records.files import Record
from attnres_jax.residuals.attnres import BlockAttnRes


class DepthWeights(Record):
    """Mean weights. In each row, entry 0 is the embedding's and entry n that of the n-th block, finished or not."""

    pre_attention: list[list[float]]
    """A row for each transformer block's attention."""

    pre_mlp: list[list[float]]
    """A row for each transformer block's MLP."""

    read_out: list[float]
    """The row of the read-out."""

    locality: float
    """The weight of the latest source, averaged over all sites but the first, which has only one source."""

    embedding_share: float
    """The weight of the embedding, averaged over the same sites."""


def summarize(scheme: BlockAttnRes, trace: Trace) -> DepthWeights:
    """Averages the depth weights of one traced pass."""
    *sublayer_rows, read_out_row = mean_weights(scheme, trace)
    later_sites = trace.memos[1:]
    return DepthWeights(
        pre_attention=sublayer_rows[0::2],
        pre_mlp=sublayer_rows[1::2],
        read_out=read_out_row,
        locality=float(np.mean([weights[-1].mean() for weights in later_sites])),
        embedding_share=float(np.mean([weights[0].mean() for weights in later_sites])),
    )


def mean_weights(scheme: BlockAttnRes, trace: Trace) -> list[list[float]]:
    """Returns a row for each site, averaged over tokens and heads. A block that the site does not read has 0."""
    blocks = ceil_div(scheme.shape.sublayers, scheme.block_size)
    table = np.zeros((len(trace.memos), 1 + blocks))
    for index, weights in enumerate(trace.memos):
        by_source = np.asarray(weights).reshape(len(weights), -1)
        table[index, blocks_read(scheme, index)] = by_source.mean(axis=1)
    return table.tolist()


def blocks_read(scheme: BlockAttnRes, index: int) -> list[int]:
    """Returns the block behind each of a site's sources. Blocks count from 1, and 0 is the embedding."""
    history_length = index // scheme.block_size + 1
    blocks = list(scheme.reads(index, history_length))
    if not scheme.seals(index):
        current_block = history_length
        blocks.append(current_block)
    return blocks
