"""The cost of training: the time, memory and compile time of loss and gradient."""

import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from attnres_jax.config import RunConfig
from attnres_jax.model.accounting import account
from attnres_jax.parallel.mesh import make_mesh, mesh_shape
from attnres_jax.residuals.evaluation import check_backend
from attnres_jax.training.program import Program
from experiments.bench import BASELINE, tpu_program
from experiments.bench.timing import compare, interleave, relative, timed

_MATMUL = "\tmatmul"  # No variant's name holds a tab.


def measure(configs: Mapping[str, RunConfig], rounds: int, report: Callable[[str], None]) -> dict[str, Any]:
    calls: dict[str, Callable[[], object]] = {}
    compiled, compile_seconds = {}, {}
    for name, config in configs.items():
        report(f"Compiling {name}.")
        check_backend(config.model.depth_backend, jax.devices()[0])
        program = _program(config, mesh_shape(config, jax.device_count()), jax.devices())
        compiled[name], compile_seconds[name] = timed(functools.partial(_compile, program))
        shape, vocab_size = (config.train.batch, config.data.context + 1), program.params["embedding"].shape[0]
        tokens = np.random.default_rng(0).integers(vocab_size, size=shape, dtype=np.int32)
        batch = jax.device_put(tokens, program.batch_sharding)
        calls[name] = functools.partial(compiled[name], program.initial_weights(), batch)
    base = configs[BASELINE]
    calls[_MATMUL], matmul_flops = _matmul(base.model.dtype)
    report(f"Timing {rounds} rounds.")
    seconds = interleave(calls, rounds)
    matmul_rates = matmul_flops / np.array(seconds.pop(_MATMUL))
    work = account(base, vocab_size)
    shares = work.flops / work.steps / jax.device_count() / np.array(seconds[BASELINE]) / matmul_rates
    return {
        **compare(seconds),
        "memory_ratio": relative({name: _temporary_bytes(one) for name, one in compiled.items()}),
        "temporary_bytes": {name: _temporary_bytes(one) for name, one in compiled.items()},
        "compile_seconds": compile_seconds,
        "compile_ratio": relative(compile_seconds),
        "matmul_flops_per_second": statistics.median(matmul_rates),
        "matmul_share": statistics.median(shares),
    }


def estimate(configs: Mapping[str, RunConfig], chip: jax.Device, report: Callable[[str], None]) -> dict[str, Any]:
    """The compiler's figures for one chip that is not attached. Our kernels declare their own bytes to it."""
    traffic, hbm, cycles, memory = {}, {}, {}, {}
    for name, config in configs.items():
        report(f"Compiling {name}.")
        check_backend(config.model.depth_backend, chip)
        compiled = _compile(_program(config, mesh_shape(config, 1), [chip]))
        costs: Any = compiled.cost_analysis()
        text = str(compiled.as_text())
        traffic[name], memory[name] = costs["bytes accessed"], _temporary_bytes(compiled)
        hbm[name], cycles[name] = tpu_program.hbm_bytes(text), tpu_program.cycles_outside_kernels(text)
    return {
        "traffic_bytes": traffic,
        "traffic_ratio": relative(traffic),
        "hbm_bytes": hbm,
        "hbm_ratio": relative(hbm),
        "cycles": cycles,
        "cycle_ratio": relative(cycles),
        "memory_ratio": relative(memory),
    }


def _program(config: RunConfig, shape: dict[str, int], devices: Sequence[jax.Device]) -> Program:
    assert config.model.vocab_size is not None
    return Program(config, config.model.vocab_size, make_mesh(shape, devices))


def _compile(program: Program) -> jax.stages.Compiled:
    """Tracing counts as compiling, so nothing may be left from another variant."""
    jax.clear_caches()
    step = jax.jit(lambda *args: program.loss_and_gradient(*args)[:2])
    with jax.set_mesh(program.mesh):
        batch = program.abstract_batch(program.config.train.batch)
        return program.compile(step.lower(program.abstract_state.weights, batch))


def _temporary_bytes(compiled: jax.stages.Compiled) -> int:
    memory = compiled.memory_analysis()
    assert memory is not None
    return memory.temp_size_in_bytes


def _matmul(dtype: str) -> tuple[Callable[[], object], float]:
    """A square product on one device, large enough to reach its peak rate; and its FLOPs."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    return functools.partial(jax.jit(jnp.matmul), matrix, matrix), 2.0 * size**3
