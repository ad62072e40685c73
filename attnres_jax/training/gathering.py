"""How weights reach the devices that compute with them, and how their gradients come back.

Between steps each device keeps a shard of every weight. Where only the batch and the experts are split, a step is one
`shard_map`, in which each device runs its own rows and all traffic is written out here:

- A *resident* weight is gathered once before the step's parts, and its gradient is reduced once after them.
- Any other is gathered just before its sublayer runs, in each part and each pass. That needs far less memory.

Matrices travel in the activations' dtype, in which they are applied anyway. Gradients travel in float32.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array

from attnres_jax.config import RunConfig
from attnres_jax.layers.sublayer import Sublayer
from attnres_jax.model.decoder import Fetch
from attnres_jax.nn.norm import widen
from attnres_jax.nn.params import Weights, bind, parameters
from attnres_jax.nn.sharding import RULES, sharding


class _Route(NamedTuple):
    """The way of one weight."""

    splits: tuple[tuple[int, tuple[str, ...]], ...]
    """Each of its axes that is gathered, with the mesh axes to gather it over."""

    copies: tuple[str, ...]
    """The mesh axes along which devices keep the same shard."""

    dtype: str | None
    """What it is rounded to, if anything."""


class Gathering:
    """The traffic of one model's weights on one mesh. The methods run inside the `shard_map`.

    Args:
        config: The run's settings.
        params: The declared parameters by path.
        mesh: The devices.
        once: Whether the sublayers' weights are resident. All others always are.
    """

    def __init__(self, config: RunConfig, params: Mapping[str, nnx.Param], mesh: Mesh, once: bool) -> None:
        self.specs = {path: sharding(mesh, param.axes, param.shape).spec for path, param in params.items()}
        self._once = once
        self._routes = {}
        for path, param in params.items():
            is_rounded = param.role == "head" or (param.role == "matrix" and path.startswith("sublayers."))
            dtype = config.model.dtype if is_rounded and not param.full_precision else None
            self._routes[path] = _route(param, self.specs[path], mesh, dtype)

    def before_step(self, shards: Weights) -> Weights:
        """Gathers the resident weights, and leaves the others as shards."""
        return {
            path: _gather(self._routes[path], shard) if self._is_resident(path) else shard
            for path, shard in shards.items()
        }

    @property
    def fetch(self) -> Fetch | None:
        """What the model must call before each sublayer, if anything."""
        return None if self._once else self._with_whole_weights

    def after_step(self, grads: Weights) -> Weights:
        """Returns each device's shard of the gradient over all devices."""
        reduced = {}
        for path, grad in grads.items():
            route = self._routes[path]
            reduced[path] = jax.lax.psum(_scatter(route, grad) if self._is_resident(path) else grad, route.copies)
        return reduced

    def _with_whole_weights(self, index: int, sublayer: Sublayer) -> Sublayer:
        weights = {}
        for path, shard in parameters(sublayer).items():
            weights[path] = _gather(self._routes[f"sublayers.{index}.{path}"], shard[...])
        return bind(sublayer, weights)

    def _is_resident(self, path: str) -> bool:
        return self._once or not path.startswith("sublayers.")


def _route(param: nnx.Param, spec: PartitionSpec, mesh: Mesh, dtype: str | None) -> _Route:
    splits = []
    copies = [name for name in RULES["batch"] if mesh.shape[name] > 1]
    for axis, (logical, entry) in enumerate(zip(param.axes, spec, strict=False)):
        names = (entry,) if isinstance(entry, str) else entry or ()
        stays_split = RULES["running_experts"] if logical == "experts" else ()
        gathered = tuple(name for name in names if name not in stays_split and mesh.shape[name] > 1)
        splits += [(axis, gathered)] if gathered else []
        copies = [name for name in copies if name not in names]
    return _Route(tuple(splits), tuple(copies), None if dtype == "float32" else dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _gather(route: _Route, shard: Array) -> Array:
    weight = jnp.asarray(shard, route.dtype)
    for axis, names in route.splits:
        weight = jax.lax.all_gather(weight, names, axis=axis, tiled=True)
    return weight


def _scatter(route: _Route, grad: Array) -> Array:
    grad = widen(grad)
    for axis, names in route.splits:
        grad = jax.lax.psum_scatter(grad, names, scatter_dimension=axis, tiled=True)
    return grad


_gather.defvjp(lambda route, shard: (_gather(route, shard), None), lambda route, _, grad: (_scatter(route, grad),))
