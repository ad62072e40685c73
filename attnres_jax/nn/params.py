"""Declaring parameters, and filling them in from a seed.

A module is built from declarations, which hold a shape and no numbers. So a model of any size can be
built and counted without a device. `initial_value` derives each random key from the parameter's path:
two models with one seed share every weight whose path they share.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

type Shape = tuple[int, ...]
type Initializer = Callable[[PRNGKeyArray, Shape], Float[Array, "..."]]
type Weights = dict[str, Float[Array, "..."]]

# A role decides the optimiser and the weight decay (see optim.py). `state` has no gradient.
type Role = Literal["matrix", "embedding", "head", "gain", "filter", "scalar", "query", "state"]


@dataclasses.dataclass(frozen=True)
class Normal:
    std: float

    def __call__(self, key: PRNGKeyArray, shape: Shape) -> Float[Array, "..."]:
        return self.std * jax.random.normal(key, shape, jnp.float32)


@dataclasses.dataclass(frozen=True)
class Constant:
    """A number, or a tuple that is broadcast along the last axis."""

    value: float | tuple[float, ...]

    def __call__(self, key: PRNGKeyArray, shape: Shape) -> Float[Array, "..."]:
        return jnp.broadcast_to(jnp.asarray(self.value, jnp.float32), shape)


def declare(
    shape: Shape,
    init: Initializer | float | tuple[float, ...],
    role: Role,
    *,
    axes: tuple[str | None, ...] | None = None,
    active: float = 1.0,
) -> nnx.Param:
    """A float32 parameter that has no value yet.

    Args:
        init: A constant, or a hashable function of a key and the shape.
        axes: A logical name per axis, for sharding. The default is to replicate.
        active: The share of the entries that one token uses.
    """
    return nnx.Param(
        jax.ShapeDtypeStruct(shape, jnp.float32),
        initializer=init if callable(init) else Constant(init),
        role=role,
        axes=axes or (None,) * len(shape),
        active=active,
    )


def parameters(module: nnx.Module) -> dict[str, nnx.Param]:
    """Every parameter by its path, such as `stack.sublayers.0.query.weight`."""
    flat = nnx.to_flat_state(nnx.state(module, nnx.Param))
    return {_name(path): param for path, param in flat}


def initial_value(
    path: str, param: nnx.Param, seed: int, sharding: jax.sharding.Sharding | None = None
) -> Float[Array, "..."]:
    digest = hashlib.sha256(f"{seed}:{path}".encode()).digest()
    return _sampler(param.initializer, param.shape, sharding)(np.frombuffer(digest[:8], "<u4"))


def initialize[M: nnx.Module](module: M, seed: int) -> M:
    """A copy of `module` with its declared parameters filled in. Others keep their values."""
    weights = {}
    for path, param in parameters(module).items():
        value = param.get_value()
        is_declared = isinstance(value, jax.ShapeDtypeStruct)
        weights[path] = initial_value(path, param, seed) if is_declared else value
    return bind(module, weights)


def bind[M: nnx.Module](module: M, weights: Mapping[str, Any]) -> M:
    """A copy of `module` that holds `weights`."""
    graph, params, *rest = nnx.split(module, nnx.Param, ...)
    filled = [(path, param.replace(weights[_name(path)])) for path, param in nnx.to_flat_state(params)]
    return nnx.merge(graph, nnx.from_flat_state(filled), *rest)


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


@functools.cache  # Layers repeat their shapes, so a few small programs initialise the whole model.
def _sampler(init: Initializer, shape: Shape, sharding: jax.sharding.Sharding | None) -> Callable[..., Array]:
    def sample(key_data: UInt32[Array, "2"]) -> Float[Array, "..."]:
        return init(jax.random.wrap_key_data(key_data, impl="threefry2x32"), shape)

    return jax.jit(sample, out_shardings=sharding)
