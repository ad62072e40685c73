"""The cost of training: the time, the memory and the compile time of one loss and gradient."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from attnres_jax.base.messages import note
from attnres_jax.config import RunConfig
from attnres_jax.model.accounting import account
from attnres_jax.nn.params import Weights
from attnres_jax.parallel.mesh import make_mesh, mesh_shape
from attnres_jax.records.files import Record
from attnres_jax.residuals.attnres import BlockAttnRes, FullAttnRes
from attnres_jax.residuals.depth_attention import stacked_depth_attention
from attnres_jax.residuals.dispatch import check_backend
from attnres_jax.residuals.registry import register_scheme
from attnres_jax.residuals.scheme import Hidden
from attnres_jax.training.program import Batch, Program
from experiments.bench import tpu_program
from experiments.bench.interleaving import (
    BASELINE,
    StepTimes,
    Timer,
    compare,
    interleave,
    relative,
    timed,
    without_compilation_cache,
)

# A plain matmul is timed among the variants under this name. No variant's name holds a tab.
_MATMUL = "\tmatmul"


class TrainingCost(StepTimes):
    """What one loss and gradient cost each variant, at one depth."""

    memory_ratio: dict[str, float]
    """Its `temporary_bytes` divided by the baseline's."""

    temporary_bytes: dict[str, int]
    """The memory that its compiled program needs besides its arguments and results."""

    compile_seconds: dict[str, float]

    compile_ratio: dict[str, float]
    """Its `compile_seconds` divided by the baseline's."""

    matmul_flops_per_second: float
    """The rate of a large plain matmul on one device."""

    matmul_share: float
    """The baseline's rate on each device, as a share of that matmul's. A slow baseline would flatter every ratio."""


class CompilerEstimate(Record):
    """What the compiler expects one loss and gradient to cost each variant on a TPU. Ratios are to the baseline."""

    traffic_bytes: dict[str, float]
    """The compiler's count of bytes accessed, on-chip memory included. Our kernels declare their own bytes to it."""

    traffic_ratio: dict[str, float]
    """The ratio of `traffic_bytes`."""

    hbm_bytes: dict[str, int]
    """Our count, from the compiled program, of the bytes that come from or go to the chip's main memory."""

    hbm_ratio: dict[str, float]
    """The ratio of `hbm_bytes`."""

    cycles: dict[str, int]
    """The compiler's estimate of the cycles outside our kernels."""

    cycle_ratio: dict[str, float]
    """The ratio of `cycles`."""

    memory_ratio: dict[str, float]
    """The ratio of the temporary memory."""

    estimated_for: str
    """The kind of chip, as JAX names it."""


def measure(configs: Mapping[str, RunConfig], rounds: int, clock: Timer = time.perf_counter) -> TrainingCost:
    """Compiles and times the loss and gradient of each variant, on all of this machine's devices.

    Args:
        configs: The settings of each variant by its name, the baseline among them. They must set `model.vocab_size`.
        rounds: How often each variant is timed.
        clock: What all times are read from.
    """
    calls: dict[str, Callable[[], object]] = {}
    compile_seconds = {}
    temporary_bytes = {}
    with without_compilation_cache():
        for name, config in configs.items():
            note(f"Compiling {name}.")
            program = _program(config, jax.devices())
            compiled, compile_seconds[name] = timed(functools.partial(_compile, program), clock)
            temporary_bytes[name] = _temporary_bytes(compiled)
            calls[name] = functools.partial(compiled, program.initial_weights(), _random_batch(program))
    baseline = configs[BASELINE]
    calls[_MATMUL], matmul_flops = _plain_matmul(baseline.model.dtype)

    note(f"Timing {rounds} rounds.")
    seconds = interleave(calls, rounds, clock)
    matmul_rates = matmul_flops / np.array(seconds.pop(_MATMUL))
    baseline_rates = _step_flops(baseline) / jax.device_count() / np.array(seconds[BASELINE])
    return TrainingCost(
        **dict(compare(seconds)),
        memory_ratio=relative(temporary_bytes),
        temporary_bytes=temporary_bytes,
        compile_seconds=compile_seconds,
        compile_ratio=relative(compile_seconds),
        matmul_flops_per_second=statistics.median(matmul_rates),
        matmul_share=statistics.median(baseline_rates / matmul_rates),
    )


def estimate(configs: Mapping[str, RunConfig], chip: jax.Device) -> CompilerEstimate:
    """Compiles the loss and gradient of each variant for one TPU chip, which need not be attached, and runs nothing."""
    traffic = {}
    hbm = {}
    cycles = {}
    temporary_bytes = {}
    for name, config in configs.items():
        note(f"Compiling {name}.")
        compiled = _compile(_program(config, [chip]))
        costs: Any = compiled.cost_analysis()
        text = str(compiled.as_text())
        traffic[name] = costs["bytes accessed"]
        hbm[name] = tpu_program.hbm_bytes(text)
        cycles[name] = tpu_program.cycles_outside_kernels(text)
        temporary_bytes[name] = _temporary_bytes(compiled)
    return CompilerEstimate(
        traffic_bytes=traffic,
        traffic_ratio=relative(traffic),
        hbm_bytes=hbm,
        hbm_ratio=relative(hbm),
        cycles=cycles,
        cycle_ratio=relative(cycles),
        memory_ratio=relative(temporary_bytes),
        estimated_for=chip.device_kind,
    )


def _vocab_size(config: RunConfig) -> int:
    """A benchmark opens no corpus, so the size must come from the settings."""
    assert config.model.vocab_size is not None
    return config.model.vocab_size


def _program(config: RunConfig, devices: Sequence[jax.Device]) -> Program:
    check_backend(config.model.depth_backend, devices[0])
    mesh = make_mesh(mesh_shape(config, len(devices)), devices)
    return Program(config, _vocab_size(config), mesh, separator=0)


def _compile(program: Program) -> jax.stages.Compiled:
    # Tracing counts as compiling, so nothing may be left from another variant.
    jax.clear_caches()

    def loss_and_gradient(weights: Weights, batch: Batch) -> tuple[Float[Array, ""], Weights]:
        loss, grads, _ = program.loss_and_gradient(weights, batch)
        return loss, grads

    with jax.set_mesh(program.mesh):
        batch = program.abstract_batch(program.rows)
        return program.compile(jax.jit(loss_and_gradient).lower(program.abstract_state.weights, batch))


def _random_batch(program: Program) -> Int[Array, "batch tokens"]:
    config = program.config
    shape = (program.rows, config.data.context + 1)
    tokens = np.random.default_rng(0).integers(_vocab_size(config), size=shape, dtype=np.int32)
    return jax.device_put(tokens, program.batch_sharding)


def _temporary_bytes(compiled: jax.stages.Compiled) -> int:
    memory = compiled.memory_analysis()
    assert memory is not None
    return memory.temp_size_in_bytes


def _step_flops(config: RunConfig) -> float:
    work = account(config, _vocab_size(config))
    return work.flops / work.steps


def _plain_matmul(dtype: str) -> tuple[Callable[[], object], float]:
    """Returns a square product on one device that is large enough to reach the peak rate, and its FLOPs."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    return functools.partial(jax.jit(jnp.matmul), matrix, matrix), 2.0 * size**3


class StackedBlock(BlockAttnRes):
    """Block AttnRes as its formula reads: every site stacks and normalises all its sources."""

    def seal(self, index: int, carry: Hidden) -> Any:
        """Keeps the block's sum as it is, without its scores."""
        return carry

    def read(self, index: int, carry: Hidden, sources: Sequence[Any]) -> tuple[Hidden, Any]:
        """Attends over the finished blocks and, inside a block, over its sum so far."""
        values = sources if self.seals(index) else [*sources, carry]
        mix = stacked_depth_attention(self.queries[index], values, self.key_gains[index], self.shape.eps)
        return self.norms[index](mix), None


class StackedFull(StackedBlock, FullAttnRes):
    """Full AttnRes that prepares nothing in advance."""

    settings_class = FullAttnRes.settings_class


def register_stacked() -> None:
    """Makes the two schemes known as `block_stacked` and `full_stacked`."""
    register_scheme("block_stacked", StackedBlock)
    register_scheme("full_stacked", StackedFull)
