"""The depth loop as a pipeline: one scan over ticks, inside one fully manual `shard_map`.

Each tick, a `switch` runs the rank's chunk as the ordinary depth loop on static sites, and a `ppermute`
passes on the carry and a window of the history. The embedding and the head stay outside, on all devices.

No collective may run inside the switch, as ranks take different branches. That includes the hidden sums in
the gradient of a replicated value, so every operand is cast to varying first.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, PyTree

from attnres_jax.config import RunConfig
from attnres_jax.layers.sublayer import Sublayer
from attnres_jax.model.schedule import Schedule
from attnres_jax.nn.params import bind, parameters
from attnres_jax.nn.sharding import RULES, constrain
from attnres_jax.nn.stats import Stats
from attnres_jax.parallel.mesh import AXES
from attnres_jax.residuals.evaluation import make_loop
from attnres_jax.residuals.scheme import Carry, Hidden, Scheme

type Slots = dict[str, Float[Array, "ranks ..."]]


def make_schedule(config: RunConfig, scheme: Scheme) -> Schedule:
    sublayers, pipeline, ranks = config.model.sublayers, config.pipeline, config.mesh.stage
    sealed_at = tuple(site for site in range(sublayers) if scheme.seals(site))
    return Schedule(sublayers, sealed_at, ranks, pipeline.virtual_stages, config.microbatches, pipeline.cache)


def run_pipeline(
    schedule: Schedule, scheme: Scheme, sublayers: Sequence[Sublayer], embedding: Hidden, remat: bool, backend: str
) -> tuple[Hidden, list[Stats]]:
    """Gives what `run_depth` gives."""
    slots, slot_of = _pack(schedule, sublayers)
    scheme_weights = {path: param[...] for path, param in parameters(scheme).items()}
    # A microbatch takes every n-th row, so that it stays spread over the data axes.
    inputs = embedding.reshape(-1, schedule.microbatches, *embedding.shape[1:]).swapaxes(0, 1)

    def on_rank(slots: Slots, scheme_weights: dict[str, Array], inputs: Array) -> tuple[Array, list[Stats]]:
        slots, scheme_weights, inputs = _varying((jax.tree.map(lambda slot: slot[0], slots), scheme_weights, inputs))
        bound = [
            bind(layer, {path: slots[name] for path, name in own.items()})
            for layer, own in zip(sublayers, slot_of, strict=True)
        ]
        outputs, stats = _Rank(schedule, bind(scheme, scheme_weights), bound, inputs, remat, backend).run()
        return outputs[None], [{key: _across_devices(key, value) for key, value in own.items()} for own in stats]

    outputs, stats = jax.shard_map(
        on_rank,
        in_specs=(PartitionSpec("stage"), PartitionSpec(), PartitionSpec(None, RULES["batch"])),
        out_specs=(PartitionSpec("stage", None, (*RULES["batch"], "tensor")), PartitionSpec()),
    )(slots, scheme_weights, constrain(inputs, None, "batch"))
    return outputs[-1].swapaxes(0, 1).reshape(embedding.shape), stats


@dataclasses.dataclass
class _Rank:
    """What one device does."""

    schedule: Schedule
    scheme: Scheme
    sublayers: Sequence[nnx.Module]
    inputs: Float[Array, "microbatches batch time width"]
    remat: bool
    backend: str

    def __post_init__(self) -> None:
        first = self.inputs[0]
        self.no_output = _zeros(first)
        self.no_carry = _zeros(jax.eval_shape(self.scheme.start, first))
        stats = [jax.eval_shape(layer, first)[1] for layer in self.sublayers]
        self.no_stats = [{key: _nothing(key, shape) for key, shape in own.items()} for own in stats]

    def run(self) -> tuple[Array, list[Stats]]:
        schedule, rank = self.schedule, jax.lax.axis_index("stage")
        branches: list[Callable[..., Any]] = [
            *(functools.partial(self._chunk, chunk) for chunk in range(schedule.chunks)),
            self._idle,
        ]
        ring = [(sender, (sender + 1) % schedule.ranks) for sender in range(schedule.ranks)]

        def tick(state: PyTree[Array], number: Array) -> tuple[PyTree[Array], Any]:
            message, cache = state
            is_active, chunk, microbatch, slot = schedule.place(number, rank)
            embedding = self.inputs[jnp.clip(microbatch, 0, schedule.microbatches - 1)]
            kept = jax.tree.map(lambda entries: entries[slot], cache)
            # Only what enters the switch is saved, and of the cache only the active slot.
            work = jax.checkpoint(
                lambda index, *operands: jax.lax.switch(index, branches, *operands), prevent_cse=False
            )
            message, kept, output, stats = work(jnp.where(is_active, chunk, schedule.chunks), embedding, message, kept)
            cache = jax.tree.map(lambda entries, new: entries.at[slot].set(new), cache, kept)
            return (jax.lax.ppermute(message, "stage", ring), cache), (output, stats)

        slots = jax.tree.map(lambda leaf: jnp.stack([leaf] * schedule.ranks), self.no_carry)
        start = (self.no_carry, [self.no_carry] * schedule.window), [slots] * schedule.cached
        _, (outputs, stats) = jax.lax.scan(tick, start, jnp.arange(schedule.ticks))
        last = schedule.ranks - 1
        places = [schedule.place(number, last) for number in range(schedule.ticks)]
        finishing = [number for number, (on, chunk, _, _) in enumerate(places) if on and chunk == schedule.chunks - 1]
        return outputs[jnp.array(finishing)], stats

    def _idle(self, embedding: Hidden, message: Any, kept: list[Carry]) -> Any:
        return message, kept, self.no_output, self.no_stats

    def _chunk(self, chunk: int, embedding: Hidden, message: tuple[Carry, list[Carry]], kept: list[Carry]) -> Any:
        schedule, (carry, window) = self.schedule, message

        def branch(index: int, x: Hidden) -> tuple[Hidden, Stats]:
            output, stats = self.sublayers[index](x.astype(embedding.dtype))
            return output, jax.lax.stop_gradient(stats)

        loop = make_loop(self.scheme, branch, self.remat, self.backend)
        if chunk == 0:
            carry = self.scheme.start(embedding)
        else:
            known = [*kept[: schedule.window_start(chunk - 1)], *window][: schedule.history_after(chunk - 1)]
            for site, sealed in zip(schedule.sealed_at, known, strict=False):
                loop.seal(site, sealed)
        sites, stats = schedule.sites[chunk], list(self.no_stats)
        if chunk == schedule.chunks - 1:
            hidden, stats[sites.start :] = loop.finish(sites, carry)
            return message, kept, hidden.astype(embedding.dtype), _varying(stats)
        carry, stats[sites.start : sites.stop] = loop.run(sites, carry)
        padded = [*loop.sealed, *[self.no_carry] * (schedule.window + schedule.cached)]
        window = padded[schedule.window_start(chunk) :][: schedule.window]
        return _varying(((_like(carry, self.no_carry), window), padded[: schedule.cached], self.no_output, stats))


def _pack(schedule: Schedule, sublayers: Sequence[Sublayer]) -> tuple[Slots, list[dict[str, str]]]:
    """Stacks weights of one shape across ranks, so that each rank receives only its own.

    Weights stay in the ordinary tree between steps, so the optimiser and checkpoints do not see the pipeline.
    Returns the stacks by name, and for each sublayer the name of the stack that holds each of its weights.
    """
    members: dict[str, dict[int, Array]] = collections.defaultdict(dict)
    slot_of: list[dict[str, str]] = [{} for _ in sublayers]
    used: collections.Counter[tuple[int, str]] = collections.Counter()
    for chunk, sites in enumerate(schedule.sites):
        rank = chunk % schedule.ranks
        for site in sites:
            for path, param in parameters(sublayers[site]).items():
                kind = f"{param.shape}{param.axes}"
                name = slot_of[site][path] = f"{kind}#{used[rank, kind]}"
                used[rank, kind] += 1
                members[name][rank] = param[...]

    def stacked(by_rank: Mapping[int, Array]) -> Array:
        filler = jnp.zeros_like(next(iter(by_rank.values())))
        return jnp.stack([by_rank.get(rank, filler) for rank in range(schedule.ranks)])

    return {name: stacked(by_rank) for name, by_rank in members.items()}, slot_of


def _varying(tree: PyTree[Array]) -> PyTree[Array]:
    def cast(x: Array) -> Array:
        return jax.lax.pcast(x, tuple(axis for axis in AXES if axis not in jax.typeof(x).mat.varying), to="varying")

    return jax.tree.map(cast, tree)


def _zeros(tree: PyTree[Any]) -> PyTree[Array]:
    return _varying(jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), tree))


def _like(tree: PyTree[Array], model: PyTree[Array]) -> PyTree[Array]:
    return jax.tree.map(lambda leaf, other: leaf.astype(other.dtype), tree, model)


def _nothing(key: str, like: Any) -> Array:
    return _varying(jnp.full(like.shape, -jnp.inf if key.startswith("max_") else 0, like.dtype))


def _across_devices(key: str, by_tick: Array) -> Array:
    by_tick = jax.lax.stop_gradient(by_tick)
    return jax.lax.pmax(by_tick.max(0), AXES) if key.startswith("max_") else jax.lax.psum(by_tick.sum(0), AXES)
