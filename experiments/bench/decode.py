"""The cost of decoding: the time of one token when the caches are half full."""

from collections.abc import Callable, Mapping

import jax
import numpy as np

from attnres_jax.base.messages import note
from attnres_jax.config import RunConfig
from attnres_jax.inference.generation import Cursor, Generator
from attnres_jax.layers.sublayer import Cache
from attnres_jax.nn.params import Weights
from attnres_jax.parallel.mesh import make_mesh
from attnres_jax.training.program import Program
from experiments.bench.interleaving import StepTimes, compare, interleave, timed, without_compilation_cache


class DecodingCost(StepTimes):
    """What one token costs each variant, at one batch size."""

    compile_seconds: dict[str, float]
    """The time of its first token, which includes tracing and compiling."""


def measure(configs: Mapping[str, RunConfig], batch: int, rounds: int) -> DecodingCost:
    """Times one decoded token of each variant on one device.

    Args:
        configs: The settings of each variant by its name, the baseline among them. They must set `model.vocab_size`.
        batch: How many texts are decoded together.
        rounds: How often each variant is timed.
    """
    backbone = _SharedBackbone()
    calls = {}
    compile_seconds = {}
    with without_compilation_cache():
        for name, config in configs.items():
            note(f"Compiling {name} at batch {batch}.")
            calls[name] = backbone.one_token(config, batch)
            _, compile_seconds[name] = timed(calls[name])
    times = compare(interleave(calls, rounds))
    return DecodingCost(**dict(times), compile_seconds=compile_seconds)


class _SharedBackbone:
    """The weights and caches that variants share wherever their shapes agree.

    Decoding is bound by memory, and two copies of one model can differ by 4% with where their arrays happen to lie.
    """

    def __init__(self) -> None:
        self.weights: dict[tuple[str, tuple[int, ...]], jax.Array] = {}
        self.caches: dict[str, list[Cache]] = {}

    def one_token(self, config: RunConfig, batch: int) -> Callable[[], object]:
        """Fills half of a variant's context, and returns a call that decodes the next token."""
        vocab_size = config.model.vocab_size
        assert vocab_size is not None
        program = Program(config, vocab_size, make_mesh({}, jax.devices()[:1]), separator=0)
        generator = Generator(program, self._share(program.initial_weights()), vocab_size)

        half = max(config.data.context // 2, 1)
        prompts = np.random.default_rng(0).integers(vocab_size, size=(batch, half), dtype=np.int32)
        prefilled = jax.block_until_ready(generator.prefill(prompts.tolist(), room=half))
        shapes = str(jax.tree.map(jax.typeof, prefilled.caches))
        self.caches[shapes] = prefilled.caches
        # The call keeps only these, so that caches which a later variant replaces are freed.
        logits = prefilled.logits
        span = prefilled.span

        def decode_token() -> object:
            # It decodes at the same position each time, so that any number of rounds fits.
            advanced = generator.advance(Cursor(logits, self.caches[shapes], span), prompts[:, 0])
            self.caches[shapes] = advanced.caches
            return advanced.logits

        return decode_token

    def _share(self, weights: Weights) -> Weights:
        """Returns `weights` with each array of the backbone replaced by the first one seen of that path and shape."""
        shared = {}
        for path, array in weights.items():
            if path.startswith("residual."):
                shared[path] = array
            else:
                shared[path] = self.weights.setdefault((path, array.shape), array)
        return shared
