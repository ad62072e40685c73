"""What a residual scheme costs in training: the time and memory of loss and gradient, against PreNorm."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping

import jax
import numpy as np

from attnres_jax.config import RunConfig
from attnres_jax.parallel.mesh import make_mesh, mesh_shape
from attnres_jax.step import Program

BASELINE = "prenorm"
SHAPE = {
    "model": {"blocks": 16, "width": 512, "heads": 8, "vocab_size": 257},
    "data": {"context": 256},
    "train": {"batch": 4, "steps": 1},
}


@dataclasses.dataclass
class Measurement:
    compile_seconds: float
    temporary_bytes: int
    seconds: list[float]


def measure(configs: Mapping[str, RunConfig], repeats: int, report: Callable[[str], None]) -> dict[str, Measurement]:
    """Each round times every variant once, in rotating order, so that a machine's drift hits all alike."""
    calls, results = {}, {}
    for name, config in configs.items():
        report(f"Compiling {name}.")
        calls[name], results[name] = _prepare(config)
    names = list(configs)
    for round_number in range(repeats):
        report(f"Round {round_number + 1} of {repeats}.")
        for name in np.roll(names, round_number):
            start = time.perf_counter()
            calls[name]()
            results[name].seconds.append(time.perf_counter() - start)
    return results


def summarize(results: Mapping[str, Measurement]) -> dict[str, dict[str, object]]:
    """A step ratio is the median over rounds of the ratio within a round."""
    base = results[BASELINE]
    ratios = {name: np.divide(one.seconds, base.seconds).tolist() for name, one in results.items()}
    return {
        "step_ratio": {name: statistics.median(values) for name, values in ratios.items()},
        "step_ratio_quartiles": {name: np.quantile(values, [0.25, 0.75]).tolist() for name, values in ratios.items()},
        "memory_ratio": {name: one.temporary_bytes / base.temporary_bytes for name, one in results.items()},
        "step_seconds": {name: statistics.median(one.seconds) for name, one in results.items()},
        "compile_seconds": {name: one.compile_seconds for name, one in results.items()},
    }


def _prepare(config: RunConfig) -> tuple[Callable[[], object], Measurement]:
    assert config.model.vocab_size is not None
    mesh = make_mesh(mesh_shape(config, jax.device_count()), jax.devices())
    program = Program(config, config.model.vocab_size, mesh)
    weights = program.initial_weights()
    tokens = np.random.default_rng(0).integers(
        config.model.vocab_size, size=(config.train.batch, config.data.context + 1)
    )
    batch = jax.device_put(tokens.astype(np.int32), program.batch_sharding)
    start = time.perf_counter()
    with jax.set_mesh(mesh):
        compiled = program.compile(jax.jit(lambda *args: program.loss_and_gradient(*args)[:2]).lower(weights, batch))
    seconds, memory = time.perf_counter() - start, compiled.memory_analysis()
    assert memory is not None

    def call() -> object:
        return jax.block_until_ready(compiled(weights, batch))

    call()
    return call, Measurement(seconds, memory.temp_size_in_bytes, [])
