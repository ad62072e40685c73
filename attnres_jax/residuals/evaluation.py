"""Choosing how a scheme's depth loop is evaluated."""

from attnres_jax.parallel.sharding import platform
from attnres_jax.residuals.scheme import Hidden, Scheme
from attnres_jax.residuals.stack import Branch, DepthLoop, Observer, Stats
from attnres_jax.residuals.two_phase import loop as two_phase


def make_loop(scheme: Scheme, branch: Branch, remat: bool, backend: str, observe: Observer | None = None) -> DepthLoop:
    """An observer is shown each site's depth weights, which only the direct loop has."""
    if backend == "direct" or observe or not two_phase.applies_to(scheme):
        return DepthLoop(scheme, branch, remat, observe)
    if backend == "auto":  # docs/performance.md has the figures behind this.
        backend = "pallas_tpu" if platform() == "tpu" else "xla"
    return two_phase.TwoPhaseLoop(scheme, branch, remat, backend)


def run_depth(
    scheme: Scheme,
    branch: Branch,
    embedding: Hidden,
    remat: bool = False,
    backend: str = "direct",
    observe: Observer | None = None,
) -> tuple[Hidden, list[Stats]]:
    """The read-out, and each sublayer's stats."""
    loop = make_loop(scheme, branch, remat, backend, observe)
    return loop.finish(range(scheme.shape.sublayers), scheme.start(embedding))
