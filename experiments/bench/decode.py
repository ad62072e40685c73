"""The cost of decoding: the time of one token with half-full caches."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from attnres_jax.config import RunConfig
from attnres_jax.inference.generation import Cursor, Generator
from attnres_jax.layers.sublayer import Cache
from attnres_jax.parallel.mesh import make_mesh
from attnres_jax.training.program import Program
from experiments.bench.timing import compare, interleave, timed


def measure(configs: Mapping[str, RunConfig], batch: int, rounds: int, report: Callable[[str], None]) -> dict[str, Any]:
    backbone = _Backbone()
    calls, first_seconds = {}, {}
    for name, config in configs.items():
        report(f"Compiling {name} at batch {batch}.")
        calls[name] = backbone.one_token(config, batch)
        first_seconds[name] = timed(calls[name])[1]
    return {**compare(interleave(calls, rounds)), "compile_seconds": first_seconds}


class _Backbone:
    """The weights and caches that variants share wherever their shapes agree.

    Decoding is bound by memory. Two copies of one model can differ by 4% with where their arrays happen to lie.
    """

    def __init__(self) -> None:
        self.weights: dict[tuple[str, tuple[int, ...]], jax.Array] = {}
        self.caches: dict[str, list[Cache]] = {}

    def one_token(self, config: RunConfig, batch: int) -> Callable[[], object]:
        vocab_size, half = config.model.vocab_size, max(config.data.context // 2, 1)
        assert vocab_size is not None
        program = Program(config, vocab_size, make_mesh({}, jax.devices()[:1]))
        weights = {
            name: array if name.startswith("residual.") else self.weights.setdefault((name, array.shape), array)
            for name, array in program.initial_weights().items()
        }
        generator = Generator(program, weights, vocab_size)
        prompts = np.random.default_rng(0).integers(vocab_size, size=(batch, half), dtype=np.int32)
        first_logits, caches, span = jax.block_until_ready(generator.prefill(prompts.tolist(), half))
        shapes = str(jax.tree.map(jax.typeof, caches))
        self.caches[shapes] = caches

        def call() -> object:
            # Always at the same position, so that any number of rounds fits.
            cursor = Cursor(first_logits, self.caches[shapes], span)
            logits, self.caches[shapes], _ = generator.advance(cursor, prompts[:, 0])
            return logits

        return call
