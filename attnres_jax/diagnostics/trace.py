"""Everything that passes through the depth loop, kept for inspection."""

from typing import Any, NamedTuple

import jax

from attnres_jax.residuals.attnres import BlockAttnRes
from attnres_jax.residuals.scheme import Carry, Hidden, Scheme
from attnres_jax.residuals.stack import Branch, DepthLoop, Site


class Trace(NamedTuple):
    sources: list[Hidden]  # The embedding, then each sublayer's output.
    inputs: list[Hidden]  # Of each sublayer, then of the head.
    memos: list[Any]  # By site. For AttnRes they are the depth weights, the read-out's included.
    carries: list[Carry]  # As they arrive at each sublayer.


def trace_depth(scheme: Scheme, branch: Branch, embedding: Hidden) -> Trace:
    sites: list[Site] = []

    def keep(index: int, site: Site) -> dict[str, jax.Array]:
        sites.append(site)
        return {}

    loop, last = DepthLoop(scheme, branch, remat=False, observe=keep), scheme.shape.sublayers
    carry, _ = loop.run(range(last), scheme.start(embedding))
    final, memos = loop.read_out(carry), [site.memo for site in sites]
    if isinstance(scheme, BlockAttnRes):
        memos.append(scheme.read(last, carry, [loop.history[i] for i in scheme.reads(last, len(loop.history))])[1])
    return Trace(
        [embedding, *(site.output for site in sites)],
        [*(site.input for site in sites), final],
        memos,
        [site.before for site in sites],
    )
