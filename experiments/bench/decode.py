"""The cost of decoding: the time of one token with half-full caches."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from attnres_jax.config import RunConfig
from attnres_jax.generation import Generator
from attnres_jax.parallel.mesh import make_mesh
from attnres_jax.step import Program
from experiments.bench.timing import compare, interleave, timed


def measure(configs: Mapping[str, RunConfig], batch: int, rounds: int, report: Callable[[str], None]) -> dict[str, Any]:
    calls, first_seconds = {}, {}
    for name, config in configs.items():
        report(f"Compiling {name} at batch {batch}.")
        calls[name] = _one_token(config, batch)
        first_seconds[name] = timed(calls[name])[1]
    return {**compare(interleave(calls, rounds)), "compile_seconds": first_seconds}


def _one_token(config: RunConfig, batch: int) -> Callable[[], object]:
    vocab_size, half = config.model.vocab_size, max(config.data.context // 2, 1)
    assert vocab_size is not None
    program = Program(config, vocab_size, make_mesh({}, jax.devices()[:1]))
    generator = Generator(program, program.initial_weights(), vocab_size)
    prompts = np.random.default_rng(0).integers(vocab_size, size=(batch, half), dtype=np.int32)
    cursor = jax.block_until_ready(generator.prefill(prompts.tolist(), half))

    def call() -> object:
        nonlocal cursor
        # Always at the same position, so that any number of rounds fits.
        cursor = generator.advance(cursor, prompts[:, 0])._replace(span=cursor.span)
        return cursor.logits

    return call
