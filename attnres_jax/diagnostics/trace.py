"""A record of everything that passes through the depth loop, from which the diagnostics are computed."""

from typing import Any, NamedTuple

from jaxtyping import Array, Int

from attnres_jax.model.decoder import Decoder
from attnres_jax.nn.stats import Stats
from attnres_jax.residuals.attnres import BlockAttnRes
from attnres_jax.residuals.scheme import Carry, Hidden, Scheme
from attnres_jax.residuals.stack import Branch, DepthLoop, Site


class Trace(NamedTuple):
    """The arrays of one forward pass, in the order of depth."""

    sources: list[Hidden]
    """The embedding, and then each sublayer's output."""

    inputs: list[Hidden]
    """What each sublayer read, and then what the head read."""

    memos: list[Any]
    """Each sublayer's memo. For AttnRes they are the depth weights, and those of the read-out come last."""

    carries: list[Carry]
    """The carry that arrived at each sublayer."""


def trace_model(model: Decoder, tokens: Int[Array, "batch time"]) -> Trace:
    """Runs a model, whose weights must be bound, and keeps what passes between its sublayers."""
    return trace_depth(model.residual, model.branch, model.embed(tokens))


def trace_depth(scheme: Scheme, branch: Branch, embedding: Hidden) -> Trace:
    """Does the same for any scheme and sublayers, with the direct loop."""
    sites: list[Site] = []

    def keep(index: int, site: Site) -> Stats:
        sites.append(site)
        return {}

    sublayers = scheme.shape.sublayers
    loop = DepthLoop(scheme, branch, remat=False, observe=keep)
    carry, _ = loop.run(range(sublayers), scheme.start(embedding))
    head_input = loop.read_out(carry)

    memos = [site.memo for site in sites]
    if isinstance(scheme, BlockAttnRes):
        # `read_out` gives no memo, so that site is read once more.
        _, read_out_weights = scheme.read(sublayers, carry, loop.sources(sublayers))
        memos.append(read_out_weights)
    return Trace(
        sources=[embedding, *(site.output for site in sites)],
        inputs=[*(site.input for site in sites), head_input],
        memos=memos,
        carries=[site.before for site in sites],
    )
