"""The choice of depth loop: the direct one, which serves every scheme, or the two-phase one for plain AttnRes.

Both compute the same function, and differ only in rounding and speed. The setting `model.depth_backend` chooses.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from attnres_jax.base.errors import UserError
from attnres_jax.base.settings import Settings
from attnres_jax.nn import kernels
from attnres_jax.nn.params import bind, parameters
from attnres_jax.nn.sharding import platform
from attnres_jax.nn.stats import Stats
from attnres_jax.residuals.attnres import BlockAttnRes, BlockSettings
from attnres_jax.residuals.scheme import Hidden, Scheme, StackShape, SublayerInput, three_inputs
from attnres_jax.residuals.stack import Branch, DepthLoop, Observer
from attnres_jax.residuals.two_phase import loop as two_phase

# What `auto` means on each platform. docs/explanations/attnres.md gives the reasons.
_DEFAULTS = {"cpu": "xla", "tpu": "pallas_tpu", "gpu": "pallas_gpu"}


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
        backend = choose_backend(scheme, backend, platform()).name
        if backend != "direct":
            return two_phase.TwoPhaseLoop(scheme, branch, remat, backend)
    return DepthLoop(scheme, branch, remat, observe, training)


def choose_backend(scheme: Scheme, backend: str, platform_name: str) -> kernels.Choice:
    """Returns the back end that a scheme really takes on a platform, if `model.depth_backend` is `backend`."""
    if not two_phase.applies_to(scheme):
        is_edited = two_phase.is_plain(scheme) and backend != "direct"
        return kernels.Choice("direct", "its code has been edited" if is_edited else None)
    backend = _DEFAULTS.get(platform_name, "direct") if backend == "auto" else backend
    if backend != f"pallas_{platform_name}":
        return kernels.Choice(backend)
    return kernels.choose(backend, "direct", platform_name, pair, backend, scheme.shape.width, scheme.settings)


def pair(backend: str, width: int, settings: Settings) -> kernels.Pair:
    """Returns a two-phase back end beside the direct loop, over simple sublayers that are enough for both phases."""
    shape = StackShape(width, sublayers=16, eps=1e-6)
    scheme = BlockAttnRes(shape, BlockSettings.model_validate(settings.model_dump() | {"sublayers_per_block": 4}))
    params = parameters(scheme)
    embedding, *arrays = kernels.random_arrays((2, 67, width), *(param.shape for param in params.values()))
    drawn = dict(zip(params, arrays, strict=True))
    # One array for all weights keeps those without a gradient, such as the first query, from dividing by zero.
    flat, unflatten = ravel_pytree(drawn | {"queries": drawn["queries"] * width**-0.5 / scheme.score_scale})

    def sublayer(index: int, x: SublayerInput) -> tuple[Hidden, Stats]:
        return jnp.sin(three_inputs(x).value + index), {}

    def run(make: Callable[..., DepthLoop], weights: Array, embedding: Hidden) -> Hidden:
        loop = make(bind(scheme, unflatten(weights)), sublayer, remat=False)
        hidden, _ = loop.finish(range(shape.sublayers), loop.start(embedding))
        return hidden

    fast = functools.partial(two_phase.TwoPhaseLoop, backend=backend)
    return kernels.Pair(functools.partial(run, fast), functools.partial(run, DepthLoop), (flat, embedding))


def check_backend(backend: str, device: jax.Device) -> None:
    """Refuses a kernel that was written for another kind of device.

    There it would be interpreted, which serves tests and is far too slow to train with.
    """
    if backend.startswith("pallas_") and backend != f"pallas_{device.platform}":
        raise UserError(f"model.depth_backend: {backend} does not run on this machine's {device.platform.upper()}.")
