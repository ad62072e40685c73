"""Choosing how a scheme's depth loop is evaluated."""

import jax

from attnres_jax.base.errors import UserError
from attnres_jax.nn.sharding import platform
from attnres_jax.nn.stats import Stats
from attnres_jax.residuals.scheme import Hidden, Scheme
from attnres_jax.residuals.stack import Branch, DepthLoop, Observer
from attnres_jax.residuals.two_phase import loop as two_phase

# docs/performance.md has the figures behind these. There are none for a GPU yet.
_DEFAULTS = {"cpu": "xla", "tpu": "pallas_tpu"}


def check_backend(backend: str, device: jax.Device) -> None:
    """Elsewhere a kernel would be interpreted, which serves tests and is far too slow to train with."""
    if backend.startswith("pallas_") and backend != f"pallas_{device.platform}":
        raise UserError(f"model.depth_backend: {backend} does not run on this machine's {device.platform.upper()}.")


def make_loop(scheme: Scheme, branch: Branch, remat: bool, backend: str, observe: Observer | None = None) -> DepthLoop:
    """An observer is shown each site's depth weights, which only the direct loop has."""
    if backend == "auto":
        backend = _DEFAULTS.get(platform(), "direct")
    if backend == "direct" or observe or not two_phase.applies_to(scheme):
        return DepthLoop(scheme, branch, remat, observe)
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
