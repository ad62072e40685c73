"""The depth loop as a pipeline over the mesh's `stage` axis. pipeline_schedule.py defines the words.

The whole pipeline is one scan over ticks, inside one fully manual `shard_map`. In each tick, a `switch` picks the
rank's chunk and runs it as the ordinary depth loop, and a `ppermute` passes the carry and a window of the history to
the next rank. The backward pass is JAX's derivative of that. The embedding and the head stay outside, on all devices.

No collective may run inside the switch, because ranks take different branches. Under `check_vma` the gradient of a
value that all devices share would hide one there, and kernels could not run, so that check is off.
"""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int, PyTree

from attnres_jax.config import RunConfig
from attnres_jax.layers.sublayer import Rows, Sublayer
from attnres_jax.model.pipeline_schedule import PipelineSchedule
from attnres_jax.nn.params import Weights, bind, parameters
from attnres_jax.nn.sharding import RULES, constrain
from attnres_jax.nn.stats import Stats, combine_devices, combine_parts, is_maximum, is_mean
from attnres_jax.parallel.mesh import AXES
from attnres_jax.residuals import extras
from attnres_jax.residuals.dispatch import make_loop, run_depth
from attnres_jax.residuals.scheme import Carry, Hidden, Scheme, SublayerInput
from attnres_jax.residuals.tracing import stand_in

type Microbatches = Float[Array, "microbatches rows time width"]
# Arrays that hold one weight of each rank along their first axis, by a name of `_stack_by_rank`'s choosing.
type Stacks = dict[str, Float[Array, "ranks ..."]]
# For one sublayer, the name of the stack that holds each of its weights, by the weight's path.
type StackNames = dict[str, str]


def make_schedule(config: RunConfig, scheme: Scheme) -> PipelineSchedule:
    """Returns the schedule of a run whose `mesh.stage` is above 1. The scheme tells where its history grows."""
    sublayers = config.model.sublayers
    return PipelineSchedule(
        sublayers=sublayers,
        sealed_at=tuple(site for site in range(sublayers) if scheme.seals(site)),
        ranks=config.mesh.stage,
        virtual_stages=config.pipeline.virtual_stages,
        microbatches=config.microbatches,
        cache=config.pipeline.cache,
    )


def run_pipeline(
    schedule: PipelineSchedule,
    scheme: Scheme,
    sublayers: Sequence[Sublayer],
    embedding: Hidden,
    remat: bool,
    backend: str,
    training: bool = False,
    rows: Rows | None = None,
) -> tuple[Hidden, list[Stats]]:
    """Computes what `run_depth` does, with the sublayers spread over the ranks.

    Args:
        schedule: Which rank runs which sublayers, and when.
        scheme: The residual scheme, with its weights. Every rank gets all of them.
        sublayers: The sublayers, with their weights. A rank gets only those of its own chunks.
        embedding: The embedded tokens of the whole batch.
        remat: Whether the backward pass of a chunk recomputes each of its sublayers once more, to save memory.
        backend: How the depth loop is evaluated, as in `model.depth_backend`.
        training: Whether this is a training pass, whose stats also hold the scheme's extras.
        rows: What the sublayers are told of the batch.

    Returns:
        The head's input, and each sublayer's stats over the whole batch.
    """
    stacks, stack_names = _stack_by_rank(schedule, sublayers)
    scheme_weights = {path: param[...] for path, param in parameters(scheme).items()}
    extra_shapes = _extra_shapes(scheme, embedding) if training else None

    def by_microbatch(array: Array) -> Array:
        """A microbatch takes every n-th row, so that it stays spread over the data axes."""
        split = array.reshape(-1, schedule.microbatches, *array.shape[1:]).swapaxes(0, 1)
        return constrain(split, None, "batch")

    inputs = jax.tree.map(by_microbatch, _Rows(embedding, *(rows or Rows())))

    def on_rank(stacks: Stacks, scheme_weights: Weights, inputs: _Rows) -> tuple[Array, list[Stats]]:
        # A rank sees only its own row of each stack.
        own_weights = jax.tree.map(lambda stack: stack[0], stacks)
        own_scheme = bind(scheme, scheme_weights)
        own_sublayers = _bind_sublayers(sublayers, stack_names, own_weights)
        rank = _Rank(schedule, own_scheme, own_sublayers, inputs, remat, backend, extra_shapes)
        outputs, stats_by_tick = rank.run()
        return outputs[None], [_over_whole_batch(stats, schedule.microbatches) for stats in stats_by_tick]

    by_rank = PartitionSpec("stage")
    everywhere = PartitionSpec()
    inputs_layout = PartitionSpec(None, RULES["batch"])
    outputs_layout = PartitionSpec("stage", None, RULES["batch"])
    pipeline = jax.shard_map(
        on_rank, in_specs=(by_rank, everywhere, inputs_layout), out_specs=(outputs_layout, everywhere), check_vma=False
    )
    outputs_by_rank, stats = pipeline(stacks, scheme_weights, inputs)

    from_last_rank = outputs_by_rank[-1]
    return from_last_rank.swapaxes(0, 1).reshape(embedding.shape), stats


class _Rows(NamedTuple):
    """The input of a batch, of one microbatch, or of all microbatches along a further first axis."""

    embedding: Float[Array, "*rows time width"]
    is_real: Bool[Array, "*rows"] | None
    documents: Int[Array, "*rows time"] | None


class _Message(NamedTuple):
    """What a rank sends to the next after each tick."""

    carry: Carry
    window: list[Carry]
    """The newest sealed carries, filled up with zeros to `PipelineSchedule.window` of them."""


class _Result(NamedTuple):
    """What one tick's work gives. All branches of the switch must agree on its shapes, so what is absent is blank."""

    message: _Message
    kept: list[Carry]
    """The oldest sealed carries of this microbatch, for the cache."""

    output: Hidden
    """The head's input, if this was the last chunk."""

    stats: list[Stats]
    """The stats of every sublayer in the model. Only those of this chunk are not blank."""


# What a rank holds between ticks: the message that it received, and its cache, whose arrays have an axis of slots.
type _RankState = tuple[_Message, list[Carry]]


class _Rank:
    """What one device does in a forward pass. `extra_shapes` is None unless that is a training pass."""

    def __init__(
        self,
        schedule: PipelineSchedule,
        scheme: Scheme,
        sublayers: Sequence[Sublayer],
        inputs: _Rows,
        remat: bool,
        backend: str,
        extra_shapes: list[Stats] | None,
    ) -> None:
        self.schedule = schedule
        self.scheme = scheme
        self.sublayers = sublayers
        self.inputs = inputs
        self.remat = remat
        self.backend = backend
        self.training = extra_shapes is not None

        example = inputs.embedding[0]
        self.blank_output = _zeros_like(example)
        self.blank_carry = _zeros_like(jax.eval_shape(scheme.start, example))
        self.blank_stats = [_blank_stats(sublayer, example) for sublayer in sublayers]
        for site, shapes in enumerate(extra_shapes or ()):
            self.blank_stats[site] |= _zeros_like(shapes)

    def run(self) -> tuple[Microbatches, list[Stats]]:
        """Returns the head's input, which is blank on all ranks but the last, and each sublayer's stats by tick."""
        schedule = self.schedule
        rank = jax.lax.axis_index("stage")

        blank_message = _Message(self.blank_carry, [self.blank_carry] * schedule.window)
        blank_slots = jax.tree.map(lambda leaf: jnp.stack([leaf] * schedule.ranks), self.blank_carry)
        blank_cache = [blank_slots] * schedule.cached

        tick: Callable[..., Any] = functools.partial(self._tick, rank)
        _, (outputs, stats) = jax.lax.scan(tick, (blank_message, blank_cache), jnp.arange(schedule.ticks))
        return outputs[jnp.array(schedule.finishing_ticks())], stats

    def _tick(
        self, rank: Int[Array, ""], state: _RankState, tick: Int[Array, ""]
    ) -> tuple[_RankState, tuple[Hidden, list[Stats]]]:
        """Does this tick's work, updates the cache, and exchanges messages with the neighbouring ranks."""
        schedule = self.schedule
        message, cache = state
        place = schedule.place(tick, rank)
        microbatch = jnp.clip(place.microbatch, 0, schedule.microbatches - 1)
        rows = jax.tree.map(lambda all_rows: all_rows[microbatch], self.inputs)
        kept = jax.tree.map(lambda slots: slots[place.slot], cache)

        # The backward pass recomputes the work. It saves only these operands, and so only one slot of the cache.
        work = jax.checkpoint(self._work, prevent_cse=False)
        job = jnp.where(place.is_active, place.chunk, schedule.chunks)
        result = work(job, rows, message, kept)

        cache = jax.tree.map(lambda slots, entry: slots.at[place.slot].set(entry), cache, result.kept)
        ring = [(sender, (sender + 1) % schedule.ranks) for sender in range(schedule.ranks)]
        received = jax.lax.ppermute(result.message, "stage", ring)
        return (received, cache), (result.output, result.stats)

    def _work(self, job: Int[Array, ""], rows: _Rows, message: _Message, kept: list[Carry]) -> _Result:
        """Runs the chunk whose number is `job`. The number after the last chunk's means idling."""
        jobs: list[Callable[..., _Result]] = []
        for chunk in range(self.schedule.chunks):
            jobs.append(functools.partial(self._run_chunk, chunk))
        jobs.append(self._idle)
        return jax.lax.switch(job, jobs, rows, message, kept)

    def _idle(self, rows: _Rows, message: _Message, kept: list[Carry]) -> _Result:
        return _Result(message, kept, self.blank_output, self.blank_stats)

    def _run_chunk(self, chunk: int, rows: _Rows, message: _Message, kept: list[Carry]) -> _Result:
        """Runs the ordinary depth loop over one chunk's sublayers, from where the chunk before it stopped."""
        schedule = self.schedule
        sites = schedule.sites[chunk]
        branch = functools.partial(self._branch, rows)
        loop = make_loop(self.scheme, branch, self.remat, self.backend, training=self.training)

        if chunk == 0:
            carry = loop.start(rows.embedding)
        else:
            carry = message.carry
            sealed_so_far = self._sealed_before(chunk, message, kept)
            for site, sealed in zip(schedule.sealed_at, sealed_so_far, strict=False):
                loop.seal(site, sealed)

        if chunk == schedule.chunks - 1:
            hidden, stats = loop.finish(sites, carry)
            output = hidden.astype(rows.embedding.dtype)
            return _Result(message, kept, output, self._among_blank_stats(sites, stats))

        carry, stats = loop.run(sites, carry)
        carry = _cast_like(carry, self.blank_carry)
        window = self._take(loop.sealed, start=schedule.window_start(chunk), count=schedule.window)
        to_keep = self._take(loop.sealed, start=0, count=schedule.cached)
        return _Result(_Message(carry, window), to_keep, self.blank_output, self._among_blank_stats(sites, stats))

    def _branch(self, rows: _Rows, index: int, x: SublayerInput) -> tuple[Hidden, Stats]:
        x = jax.tree.map(lambda way: way.astype(rows.embedding.dtype), x)
        output, stats = self.sublayers[index].on_rows(x, Rows(rows.is_real, rows.documents))
        return output, jax.lax.stop_gradient(stats)

    def _sealed_before(self, chunk: int, message: _Message, kept: list[Carry]) -> list[Carry]:
        """Returns the carries that earlier chunks sealed: the older from the cache, and the newer from the message."""
        sender = chunk - 1
        older = kept[: self.schedule.window_start(sender)]
        with_blanks = [*older, *message.window]
        return with_blanks[: self.schedule.history_after(sender)]

    def _take(self, sealed: list[Carry], start: int, count: int) -> list[Carry]:
        """Returns `count` sealed carries from `start` on, with blanks for those that do not exist yet."""
        taken = sealed[start : start + count]
        return taken + [self.blank_carry] * (count - len(taken))

    def _among_blank_stats(self, sites: range, stats: list[Stats]) -> list[Stats]:
        """Returns stats for the whole model, given those of the sublayers in `sites`."""
        stats = _cast_like(stats, self.blank_stats[sites.start : sites.stop])
        return [*self.blank_stats[: sites.start], *stats, *self.blank_stats[sites.stop :]]


def _stack_by_rank(schedule: PipelineSchedule, sublayers: Sequence[Sublayer]) -> tuple[Stacks, list[StackNames]]:
    """Stacks weights of one shape across the ranks, so that splitting the stacks gives each rank only its own.

    A rank's n-th weight of some shape and layout goes into the n-th stack of that kind. This happens within the step.
    Between steps the weights stay in the ordinary tree, so the optimizer and the checkpoints do not see the pipeline.
    """
    members: dict[str, dict[int, Array]] = collections.defaultdict(dict)
    stack_names: list[StackNames] = [{} for _ in sublayers]
    placed: collections.Counter[tuple[int, str]] = collections.Counter()
    for chunk, sites in enumerate(schedule.sites):
        rank = chunk % schedule.ranks
        for site in sites:
            for path, param in parameters(sublayers[site]).items():
                kind = f"{param.shape}{param.axes}"
                name = f"{kind}#{placed[rank, kind]}"
                placed[rank, kind] += 1
                members[name][rank] = param[...]
                stack_names[site][path] = name

    stacks = {name: _stack(by_rank, schedule.ranks) for name, by_rank in members.items()}
    return stacks, stack_names


def _stack(by_rank: Mapping[int, Array], ranks: int) -> Float[Array, "ranks ..."]:
    """A rank that has no weight for this stack gets zeros."""
    any_member = next(iter(by_rank.values()))
    filler = jnp.zeros_like(any_member)
    return jnp.stack([by_rank.get(rank, filler) for rank in range(ranks)])


def _bind_sublayers(
    sublayers: Sequence[Sublayer], stack_names: list[StackNames], own_weights: Mapping[str, Array]
) -> list[Sublayer]:
    """Gives every sublayer this rank's rows of its stacks. They are right for the sublayers that this rank runs."""
    bound = []
    for sublayer, names in zip(sublayers, stack_names, strict=True):
        weights = {path: own_weights[name] for path, name in names.items()}
        bound.append(bind(sublayer, weights))
    return bound


def _blank_stats(sublayer: Sublayer, example: Hidden) -> Stats:
    """Returns stats in the shapes that this sublayer reports, with values that change no maximum and no sum."""
    _, shapes = jax.eval_shape(sublayer, example)
    blank = {}
    for name, like in shapes.items():
        neutral = -jnp.inf if is_maximum(name) else 0
        blank[name] = jnp.full(like.shape, neutral, like.dtype)
    return blank


def _extra_shapes(scheme: Scheme, embedding: Hidden) -> list[Stats]:
    """Returns the shapes of what the scheme adds to each sublayer's stats in a training pass."""
    _, shapes = jax.eval_shape(lambda: run_depth(scheme, stand_in, embedding, training=True))
    return shapes


def _over_whole_batch(stats_by_tick: Stats, microbatches: int) -> Stats:
    """Joins one sublayer's stats over all ticks and all devices."""
    joined = {}
    for name, by_tick in stats_by_tick.items():
        if name != extras.LOSS:
            by_tick = jax.lax.stop_gradient(by_tick)
        if is_mean(name):
            # Each microbatch met the sublayer at one tick of one rank. All the other entries are zeros.
            parts = microbatches * jax.lax.axis_size(RULES["batch"])
            joined[name] = jax.lax.psum(by_tick.sum(axis=0), AXES) / parts
            continue
        joined[name] = combine_devices(name, combine_parts(name, by_tick), AXES)
    return joined


def _zeros_like(tree: PyTree[Any]) -> PyTree[Array]:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), tree)


def _cast_like(tree: PyTree[Array], example: PyTree[Array]) -> PyTree[Array]:
    return jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), tree, example)
