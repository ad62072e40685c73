"""The choice of depth loop: the direct one, which serves every scheme, or the two-phase one for plain AttnRes.

Both compute the same function, and differ only in rounding and speed. The setting `model.depth_backend` chooses.
"""

import jax

from attnres_jax.base.errors import UserError
from attnres_jax.nn.sharding import platform
from attnres_jax.nn.stats import Stats
from attnres_jax.residuals.scheme import Hidden, Scheme
from attnres_jax.residuals.stack import Branch, DepthLoop, Observer
from attnres_jax.residuals.two_phase import loop as two_phase

# What `auto` means on each platform. docs/explanations/attnres.md gives the reasons.
_DEFAULTS = {"cpu": "xla", "tpu": "pallas_tpu"}


def run_depth(
    scheme: Scheme,
    branch: Branch,
    embedding: Hidden,
    remat: bool = False,
    backend: str = "direct",
    observe: Observer | None = None,
    training: bool = False,
) -> tuple[Hidden, list[Stats]]:
    """Runs all of a model's sublayers, from the embedding to the read-out.

    Args:
        scheme: The residual scheme, with its weights bound.
        branch: Runs one sublayer.
        embedding: The embedded tokens.
        remat: Whether the backward pass recomputes each site instead of keeping its activations.
        backend: A value of `model.depth_backend`, or `one_token` for a step of decoding.
        observe: If given, it is called after each sublayer, and adds to that sublayer's stats.
        training: Whether this is a training pass, whose stats also hold the scheme's extras.

    Returns:
        The head's input, and each sublayer's stats.
    """
    loop = make_loop(scheme, branch, remat, backend, observe, training)
    return loop.finish(range(scheme.shape.sublayers), loop.start(embedding))


def make_loop(
    scheme: Scheme, branch: Branch, remat: bool, backend: str, observe: Observer | None = None, training: bool = False
) -> DepthLoop:
    """Returns the loop for one pass, for a caller that runs only some sites. The arguments are those of `run_depth`."""
    # An observer is shown each site's depth weights, which only the direct loop has.
    if backend != "direct" and observe is None:
        backend = resolve_backend(scheme, backend, platform())
        if backend != "direct":
            return two_phase.TwoPhaseLoop(scheme, branch, remat, backend)
    return DepthLoop(scheme, branch, remat, observe, training)


def resolve_backend(scheme: Scheme, backend: str, platform_name: str) -> str:
    """Returns the back end that a scheme really takes on a platform, if `model.depth_backend` is `backend`."""
    if not two_phase.applies_to(scheme):
        return "direct"
    return _DEFAULTS.get(platform_name, "direct") if backend == "auto" else backend


def check_backend(backend: str, device: jax.Device) -> None:
    """Refuses a kernel that was written for another kind of device.

    There it would be interpreted, which serves tests and is far too slow to train with.
    """
    if backend.startswith("pallas_") and backend != f"pallas_{device.platform}":
        raise UserError(f"model.depth_backend: {backend} does not run on this machine's {device.platform.upper()}.")
