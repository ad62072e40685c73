"""Declaring parameters, and giving them values.

A module is built from declarations, which hold a shape and no numbers, so a model of any size can be built and
counted without a device. Values come later: `initialize` draws them from a seed, and `bind` puts in given ones.

A parameter is known by its path, the attribute names that lead to it, such as `sublayers.0.query.weight`. Its random
key follows from the seed and that path alone. Two models with one seed therefore start with the same value for every
path that they share, which is what lets a study compare residual schemes seed by seed. Checkpoints are keyed by path
too, so renaming an attribute changes the initial weights and strands the stored runs.
"""

import contextlib
import contextvars
import dataclasses
import difflib
import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

from attnres_jax.base.errors import UserError

type Shape = tuple[int, ...]
type Initializer = Callable[[PRNGKeyArray, Shape], Float[Array, "..."]]
# The values of a model's parameters, by path.
type Weights = dict[str, Float[Array, "..."]]
# What a parameter is for. `declare` explains each role, and training/optimizer.py acts on it.
type Role = Literal["matrix", "embedding", "head", "gain", "filter", "scalar", "query", "state"]
ROLES: tuple[str, ...] = get_args(Role.__value__)

# Compiling a draw takes half a second on a CPU, so all arrays of up to this many entries share one program.
_SHARED_DRAW = 2**15

_roles_matter = contextvars.ContextVar("roles_matter", default=True)


@dataclasses.dataclass(frozen=True)
class Normal:
    """An initializer that draws each entry from a normal distribution with mean 0."""

    std: float

    def __call__(self, key: PRNGKeyArray, shape: Shape) -> Float[Array, "..."]:
        return self.std * jax.random.normal(key, shape, jnp.float32)


@dataclasses.dataclass(frozen=True)
class Constant:
    """An initializer that fills the array with one number, or repeats a tuple that spans its last axis."""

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
    fan_in: float | None = None,
    full_precision: bool = False,
) -> nnx.Param:
    """Makes a float32 parameter that has no value yet. A residual scheme must make all of its parameters this way.

    Args:
        shape: The shape of the array.
        init: How the array starts. A number fills it, and a tuple gives the entries along its last axis. A function
            is called with a random key and the shape; it must be hashable, and JAX must be able to trace it.
        role: What the parameter is for, which decides its optimizer and its weight decay.

            - "matrix": a linear map, or a stack of them. It is decayed, and Muon trains it if the run uses Muon.
            - "embedding", "head": the two tables of the vocabulary. AdamW trains them, with decay.
            - "filter": weights that mix but do not suit Muon, such as a convolution's taps. AdamW, with decay.
            - "gain": the gain of a norm. AdamW, with decay only if the run uses Muon.
            - "scalar": a gate, a bias or a rate. AdamW, without decay.
            - "query": a depth query. It follows the settings in `optimizer.queries`.
            - "state": a value that the optimizer leaves alone, such as the routing bias of the experts. A scheme may
              change it in `after_update`.
        axes: A logical name, or None, for each axis. `attnres_jax.nn.sharding.RULES` lists the names, such as "width",
            and the mesh axes that each is split over. By default every device holds the whole array.
        active: The share of the entries that one token uses, which is below 1 for a stack of experts. It is the share
            that counts towards the model's activated parameters.
        fan_in: How many of its entries add up in one number that it makes. Under `optimizer.base_width` its rate falls
            as this grows with the width. By default it is the rows of a "matrix", the last axis of a "head" or a
            "query", and otherwise 1.
        full_precision: Set it for a sublayer's "matrix" that is not applied in the activations' dtype. Otherwise it
            may be rounded to that dtype on its way between devices.

    Returns:
        A Flax parameter, to be stored as an attribute of a module. Until the model is given its weights, it holds
        only a `jax.ShapeDtypeStruct`, so `__init__` cannot compute with it.

    Raises:
        UserError: The role is unknown.

    Examples:
        A scale for each sublayer, which starts at zero:

        >>> from attnres_jax import PreNorm, Settings, StackShape, declare
        >>> class Scaled(PreNorm):
        ...     def __init__(self, shape, settings):
        ...         super().__init__(shape, settings)
        ...         self.scales = declare((shape.sublayers,), 0.0, "scalar")
        ...
        ...     def write(self, index, carry, output, memo):
        ...         return (carry + self.scales[index] * output).astype(carry.dtype)
        >>> Scaled(StackShape(width=8, sublayers=4, eps=1e-6), Settings()).scales.shape
        (4,)
    """
    if role not in ROLES and _roles_matter.get():
        (nearest,) = difflib.get_close_matches(str(role).lower(), ROLES, n=1, cutoff=0)
        raise UserError(f"declare: unknown role {role!r}. The nearest is '{nearest}'. Choose from: {', '.join(ROLES)}.")
    return nnx.Param(
        jax.ShapeDtypeStruct(shape, jnp.float32),
        initializer=init if callable(init) else Constant(init),
        role=role,
        axes=axes or (None,) * len(shape),
        active=active,
        fan_in=_default_fan_in(shape, role) if fan_in is None else fan_in,
        full_precision=full_precision,
    )


@contextlib.contextmanager
def any_role() -> Iterator[None]:
    """Lets `declare` take unknown roles, for a model that will not be trained. A stored run's plugin may have them."""
    token = _roles_matter.set(False)
    try:
        yield
    finally:
        _roles_matter.reset(token)


def parameters(module: nnx.Module) -> dict[str, nnx.Param]:
    """Returns every parameter of a module and of the modules inside it, by path."""
    state = nnx.state(module, nnx.Param)
    return {_path(keys): param for keys, param in nnx.to_flat_state(state)}


def initial_value(
    path: str, param: nnx.Param, seed: int, sharding: jax.sharding.Sharding | None = None
) -> Float[Array, "..."]:
    """Draws the value that a declared parameter starts with.

    Args:
        path: The parameter's path in the whole model. Together with the seed it decides the random key.
        param: The declaration.
        seed: The run's seed.
        sharding: The layout to make the array in, so that no device has to hold all of it. It changes no number.
    """
    digest = hashlib.sha256(f"{seed}:{path}".encode()).digest()
    key_data = np.frombuffer(digest[:8], "<u4")
    init = param.initializer
    if not isinstance(init, Normal):
        return _sampler(init, param.shape, sharding)(key_data)

    size = math.prod(param.shape)
    is_on_one_device = sharding is None or sharding.num_devices == 1
    if size <= _SHARED_DRAW and is_on_one_device and jax.config.jax_threefry_partitionable:
        # An entry depends only on the key and on its place in row-major order, so a longer draw starts the same.
        with jax.ensure_compile_time_eval():
            longer = np.asarray(_normal_sampler((_SHARED_DRAW,), None)(key_data, init.std))
        return jax.device_put(longer[:size].reshape(param.shape), sharding)
    return _normal_sampler(param.shape, sharding)(key_data, init.std)


def initialize[M: nnx.Module](module: M, seed: int) -> M:
    """Returns a copy of `module` with its declared parameters drawn from `seed`. Those that have a value keep it."""
    weights = {}
    for path, param in parameters(module).items():
        value = param.get_value()
        is_only_declared = isinstance(value, jax.ShapeDtypeStruct)
        weights[path] = initial_value(path, param, seed) if is_only_declared else value
    return bind(module, weights)


def bind[M: nnx.Module](module: M, weights: Mapping[str, Any]) -> M:
    """Returns a copy of `module` whose parameters hold `weights`, which needs an array for every path."""
    if hasattr(module, "activate_plugins"):  # Every pass of a model starts here, and another may have run in between.
        module.activate_plugins()
    graph, params, *rest = nnx.split(module, nnx.Param, ...)
    filled = [(keys, param.replace(weights[_path(keys)])) for keys, param in nnx.to_flat_state(params)]
    return nnx.merge(graph, nnx.from_flat_state(filled), *rest)


def _default_fan_in(shape: Shape, role: Role) -> int:
    if role == "matrix" and len(shape) >= 2:
        return shape[-2]
    if role in ("matrix", "head", "query") and shape:
        return shape[-1]
    return 1


def _path(keys: tuple[Any, ...]) -> str:
    return ".".join(str(key) for key in keys)


@functools.cache  # Layers repeat their shapes, so a few small programs initialise the whole model.
def _sampler(init: Initializer, shape: Shape, sharding: jax.sharding.Sharding | None) -> Callable[..., Array]:
    def sample(key_data: UInt32[Array, "2"]) -> Float[Array, "..."]:
        key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
        return init(key, shape)

    return jax.jit(sample, out_shardings=sharding)


@functools.cache
def _normal_sampler(shape: Shape, sharding: jax.sharding.Sharding | None) -> Callable[..., Array]:
    def sample(key_data: UInt32[Array, "2"], std: float) -> Float[Array, "..."]:
        key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
        return Normal(std)(key, shape)

    return jax.jit(sample, out_shardings=sharding)
