"""The values of `model.activation`."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_gelu = functools.partial(jax.nn.gelu, approximate=False)
_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "swiglu": jax.nn.silu,
    "geglu": _gelu,
    "gelu": _gelu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
}


def activate(name: str, gate: Float[Array, "*shape"] | None, up: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Returns f(gate) * up, or f(up) for an activation without a gate."""
    function = _FUNCTIONS[name]
    return function(up) if gate is None else function(gate) * up
