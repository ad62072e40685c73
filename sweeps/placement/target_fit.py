"""Whether a run fits a TPU slice, found by compiling its real training step for that slice."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import jax

from attnres_jax.parallel import hardware
from attnres_jax.parallel.mesh import make_mesh, mesh_shape
from attnres_jax.records.files import Record
from attnres_jax.training.layout import lay_out
from attnres_jax.training.program import Program
from sweeps.planning.runs import Run

_SECONDS_PER_HOUR = 3600
# How the compiler says what a program that it refuses would have needed.
_MEMORY_IN_REFUSAL = re.compile(r"(?:Used|HLO temporaries \() ?(?P<number>[\d.]+)(?P<unit>[KMGT])")
_BYTES_PER_UNIT = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


class PipelineTraffic(Record):
    """What the stages of a pipeline send to each other, and how long they idle."""

    tensors_per_tick: int
    """The tensors that a stage sends at each tick of the schedule: the carry, and entries of the history."""

    bytes_per_chip_and_step: int
    """The bytes that one chip sends in a training step, forward and backward."""

    bubble: float
    """The share of the ticks in which a stage has nothing to do."""


class KernelCalls(Record):
    """How often the compiled step calls each custom kernel."""

    splash: int
    """Splash attention."""

    ragged: int
    """The ragged matmuls of the experts."""

    depth_attention: int
    """The kernels of AttnRes."""


class TargetFit(Record):
    """What compiling one run for a slice showed. Nothing in it was measured on a chip."""

    mesh: dict[str, int]
    """The size of each axis of the device mesh."""

    accumulate: int
    """The parts in which a step takes its batch."""

    chip_bytes: int
    """The nominal memory of one chip."""

    chip_hours: float
    """What the whole run would cost at `utilisation`."""

    utilisation: float
    """The share of the chips' peak FLOP/s that was assumed."""

    pipeline: PipelineTraffic | None
    """The traffic between stages, or None without a pipeline."""

    state_bytes: int
    """One chip's share of the weights and the optimizer's state."""

    bytes_per_chip: int | float | None
    """One chip's peak memory. It is None if the state alone is too large, or if the compiler gave no figure."""

    kernels: KernelCalls | None
    """The custom kernels in the compiled step, or None if it did not compile."""

    fits: bool
    """Whether the step compiled within one chip's memory."""

    advice: str | None
    """What to change if it does not fit."""


class _Compilation(NamedTuple):
    fits: bool
    bytes_per_chip: int | float | None = None
    kernels: KernelCalls | None = None


def check_fit(run: Run, devices: Sequence[jax.Device], utilisation: float) -> TargetFit:
    """Compiles a run's training step for a slice, and reports its memory and cost.

    Args:
        run: The run, whose corpus need not exist.
        devices: Those of the slice, from `slice_devices`.
        utilisation: The share of the peak FLOP/s that the chip-hours assume.
    """
    chip = hardware.chip(devices[0].device_kind)
    assert chip is not None, "Every generation that a target can name has its figures."
    config = lay_out(run.config, run.account, len(devices), chip.usable_memory)
    shape = mesh_shape(config, len(devices))
    program = Program(config, run.account.vocab_size, make_mesh(shape, devices))
    traffic = _pipeline_traffic(program, shape)
    state_bytes = _state_bytes_per_chip(program)
    compilation = _compile(program) if state_bytes < chip.memory else _Compilation(fits=False)
    return TargetFit(
        mesh=shape,
        accumulate=config.train.accumulate,
        chip_bytes=int(chip.memory),
        chip_hours=run.account.flops / (chip.peak_flops * utilisation) / _SECONDS_PER_HOUR,
        utilisation=utilisation,
        pipeline=traffic,
        state_bytes=state_bytes,
        bytes_per_chip=compilation.bytes_per_chip,
        kernels=compilation.kernels,
        fits=compilation.fits,
        advice=None if compilation.fits else _advice(program, shape, state_bytes, chip.memory),
    )


def _state_bytes_per_chip(program: Program) -> int:
    total = 0
    for array in jax.tree.leaves(program.abstract_state):
        shard_shape = array.sharding.shard_shape(array.shape)
        total += math.prod(shard_shape) * array.dtype.itemsize
    return total


def _compile(program: Program) -> _Compilation:
    try:
        compiled = program.compile(program.lower_train_step())
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return _Compilation(fits=False, bytes_per_chip=_bytes_in_refusal(str(error)))
    memory = compiled.memory_analysis()
    assert memory is not None, "The TPU compiler always reports memory."
    kernels = _count_kernels(compiled.as_text() or "")
    return _Compilation(fits=True, bytes_per_chip=memory.peak_memory_in_bytes, kernels=kernels)


def _bytes_in_refusal(message: str) -> float | None:
    match = _MEMORY_IN_REFUSAL.search(message)
    if match is None:
        return None
    return float(match["number"]) * _BYTES_PER_UNIT[match["unit"]]


def _count_kernels(hlo: str) -> KernelCalls:
    calls = [line for line in hlo.splitlines() if "tpu_custom_call" in line]

    def count(pattern: str) -> int:
        return sum(1 for line in calls if re.search(pattern, line))

    return KernelCalls(splash=count("splash"), ragged=count("ragged"), depth_attention=count(r"%depth_\S+ = "))


def _pipeline_traffic(program: Program, shape: dict[str, int]) -> PipelineTraffic | None:
    schedule = program.schedule
    if schedule is None:
        return None
    config = program.config
    rows_per_chip = program.rows_per_pass // (schedule.microbatches * shape["data"] * shape["fsdp"])
    hidden = jax.ShapeDtypeStruct((rows_per_chip, config.data.context, config.model.width), config.model.dtype)
    carry = jax.eval_shape(program.model.residual.start, hidden)
    carry_bytes = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(carry))

    tensors_per_tick = 1 + schedule.window
    forward_bytes = config.train.accumulate * schedule.ticks * tensors_per_tick * carry_bytes
    return PipelineTraffic(
        tensors_per_tick=tensors_per_tick,
        bytes_per_chip_and_step=2 * forward_bytes,  # The backward pass sends as much.
        bubble=schedule.bubble,
    )


def _advice(program: Program, shape: dict[str, int], state_bytes: int, chip_bytes: float) -> str:
    """Lists the changes that would lower this run's memory per chip."""
    config = program.config
    changes = []
    if state_bytes > chip_bytes / 3:
        if shape["data"] > 1:
            changes.append("move devices from mesh.data to mesh.fsdp or mesh.expert")
        else:
            changes.append("take a larger slice")
    if not config.model.remat:
        changes.append("set model.remat=true")
    if config.model.dtype == "float32":
        changes.append("set model.dtype=bfloat16")
    batch_splits = config.microbatches * shape["data"] * shape["fsdp"] * shape["expert"]
    rows_per_chip = program.rows_per_pass // batch_splits
    if rows_per_chip > 1:
        changes.append(f"raise train.accumulate, up to {rows_per_chip * config.train.accumulate}")
    if shape["stage"] > 1:
        changes.append("add stages")
    if not changes:
        return "split each sequence with mesh.tensor, or take chips with more memory"
    return "; or ".join(changes)
