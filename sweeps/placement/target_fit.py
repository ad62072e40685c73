"""Whether a run fits a target, found by compiling its real training step for those devices."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import jax

from attnres_jax.base.errors import UserError
from attnres_jax.nn.kernels import SWITCH
from attnres_jax.parallel import hardware
from attnres_jax.parallel.mesh import make_mesh, mesh_shape
from attnres_jax.records.files import Record
from attnres_jax.training.layout import estimated_bytes, lay_out, memory_advice
from attnres_jax.training.program import Program
from sweeps.placement.gpu_target import COMPILER_OPTIONS, without_cudnn
from sweeps.placement.step_time import StepTime, estimate_step
from sweeps.placement.utilisation import Utilisation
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
    """How many calls of each custom kernel the compiled step holds."""

    splash: int
    """Flash attention: Splash, or on a GPU cuDNN's."""

    ragged: int
    """The grouped matmuls of the experts."""

    depth_attention: int
    """The kernels of AttnRes."""

    delta_rule: int
    """The kernels of KDA."""


class TargetFit(Record):
    """What compiling one run for a target showed. Nothing in it was measured on a chip."""

    mesh: dict[str, int]
    """The size of each axis of the device mesh."""

    accumulate: int
    """The parts in which a step takes its batch."""

    gather_once: bool
    """Whether it gathers the weights once, and not for each use."""

    estimated_bytes: int
    """The estimate from shapes by which that layout was chosen. The compiler's figure is `bytes_per_chip`."""

    chip_bytes: int
    """The memory of one chip. On a GPU it is the share that JAX may use."""

    chip_hours: float
    """What the whole run would cost at `utilisation`."""

    utilisation: float
    """The share of the chips' peak FLOP/s that was stated, or measured by a pilot, or else estimated."""

    step: StepTime | None
    """For GPUs, the estimated time of a step."""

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
    text: str = ""


def check_fit(run: Run, devices: Sequence[jax.Device], utilisation: Utilisation) -> tuple[TargetFit, str]:
    """Compiles a run's training step for a target. Returns its memory and cost, and the program's text if it has one.

    Args:
        run: The run, whose corpus need not exist.
        devices: Those of the target, from `target_devices`.
        utilisation: What the chip-hours assume. On GPUs the step's own estimate replaces that of its backbone.
    """
    chip = hardware.chip(devices[0].device_kind)
    assert chip is not None, "Every chip that a target can name has its figures."
    config = lay_out(run.config, run.account, len(devices), chip.usable_memory)
    shape = mesh_shape(config, len(devices))
    program = Program(config, run.account.vocab_size, make_mesh(shape, devices), separator=0)
    state_bytes = _state_bytes_per_chip(program)
    compilation = _compile(program, chip) if state_bytes < chip.usable_memory else _Compilation(fits=False)

    step = estimate_step(compilation.text, chip) if chip.gpu and compilation.text else None
    share = utilisation.share
    if step is not None and utilisation.basis == "backbone":
        share = run.account.flops / run.account.steps / (len(devices) * chip.peak_flops * step.seconds)
    fit = TargetFit(
        mesh=shape,
        accumulate=config.train.accumulate,
        gather_once=bool(config.train.gather_once),
        estimated_bytes=round(estimated_bytes(config, run.account)),
        chip_bytes=int(chip.usable_memory),
        chip_hours=run.account.flops / (chip.peak_flops * share) / _SECONDS_PER_HOUR,
        utilisation=share,
        step=step,
        pipeline=_pipeline_traffic(program, shape),
        state_bytes=state_bytes,
        bytes_per_chip=compilation.bytes_per_chip,
        kernels=_count_kernels(compilation.text) if compilation.text else None,
        fits=compilation.fits,
        advice=None if compilation.fits else memory_advice(config, run.account),
    )
    return fit, compilation.text


def _state_bytes_per_chip(program: Program) -> int:
    total = 0
    for array in jax.tree.leaves(program.abstract_state):
        shard_shape = array.sharding.shard_shape(array.shape)
        total += math.prod(shard_shape) * array.dtype.itemsize
    return total


def _compile(program: Program, chip: hardware.Chip) -> _Compilation:
    """The TPU's compiler refuses a program that is too large, and the GPU's only tells its size."""
    try:
        if chip.gpu:
            with without_cudnn(chip.gpu):
                compiled = program.compile(program.lower_train_step(), COMPILER_OPTIONS)
        else:
            compiled = program.compile(program.lower_train_step())
    except NotImplementedError as error:
        if not chip.gpu or "head dim" not in str(error):  # Before Hopper, cuDNN has no heads as large as MLA's.
            raise
        raise UserError(
            f"cuDNN cannot serve this model on that GPU, so a run would do without it: {error} "
            f"To compile that step, set {SWITCH}=cudnn."
        ) from None
    except jax.errors.JaxRuntimeError as error:
        if chip.gpu or "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return _Compilation(fits=False, bytes_per_chip=_bytes_in_refusal(str(error)))
    memory = compiled.memory_analysis()
    assert memory is not None, "Both compilers always report memory."
    # All temporaries lie in one allocation, gaps included, so that may be more than what is alive at the peak.
    outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    allocated = memory.argument_size_in_bytes + outputs + memory.temp_size_in_bytes
    peak = allocated if chip.gpu else memory.peak_memory_in_bytes
    return _Compilation(fits=peak <= chip.usable_memory, bytes_per_chip=peak, text=compiled.as_text() or "")


def _bytes_in_refusal(message: str) -> float | None:
    match = _MEMORY_IN_REFUSAL.search(message)
    if match is None:
        return None
    return float(match["number"]) * _BYTES_PER_UNIT[match["unit"]]


def _count_kernels(hlo: str) -> KernelCalls:
    calls = [line for line in hlo.splitlines() if re.search(r"tpu_custom_call|gpu\.triton|cudnn_attention", line)]

    def count(pattern: str) -> int:
        return sum(1 for line in calls if re.search(pattern, line))

    return KernelCalls(
        splash=count("splash|cudnn_attention"),
        ragged=count('ragged|name = "grouped_'),
        depth_attention=count(r'%depth_\S+ = |name = "depth_'),
        delta_rule=count('name = "delta_'),
    )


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
