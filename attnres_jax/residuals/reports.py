"""The weights that a scheme gives its sources, at every site of one pass."""

from attnres_jax.nn.stats import Stats
from attnres_jax.residuals.scheme import Hidden, Scheme, SourceWeights
from attnres_jax.residuals.stack import Branch, DepthLoop, Site


def site_weights(scheme: Scheme, branch: Branch, embedding: Hidden) -> list[SourceWeights] | None:
    """Runs the direct loop, and returns what `Scheme.report_weights` says at each site.

    The read-out comes last. It is missing if the scheme overrides `read_out`, which gives no memo, or if the scheme
    reports nothing there. The result is None unless the scheme reports weights at every sublayer.
    """
    reported = []

    def keep(index: int, site: Site) -> Stats:
        reported.append(scheme.report_weights(index, site.memo))
        return {}

    sublayers = scheme.shape.sublayers
    loop = DepthLoop(scheme, branch, remat=False, observe=keep)
    carry, _ = loop.run(range(sublayers), loop.start(embedding))
    by_site = [weights for weights in reported if weights is not None]
    if len(by_site) < sublayers:
        return None

    if type(scheme).read_out is not Scheme.read_out:
        return by_site
    if scheme.seals(sublayers):
        loop.seal(sublayers, carry)
    _, memo = scheme.read(sublayers, carry, loop.sources(sublayers))
    of_read_out = scheme.report_weights(sublayers, memo)
    return by_site if of_read_out is None else [*by_site, of_read_out]
