"""Continuing prompts with a model's caches: a prefill in chunks, then one token at a time."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from attnres_jax.base.errors import UserError
from attnres_jax.layers.sublayer import Cache, Span
from attnres_jax.nn.params import Weights, bind
from attnres_jax.training.program import Program

type Ids = Sequence[int]
type Logits = Float[Array, "batch vocab"]


@dataclasses.dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # Greedy.
    top_k: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"The temperature must be 0 or more, got {self.temperature}.")
        if self.top_k and not self.temperature:
            raise UserError("--top-k needs a --temperature above 0.")


GREEDY = Sampling()


class Cursor(NamedTuple):
    """A batch after some tokens. Advancing it uses up its caches."""

    logits: Logits  # Of the next token.
    caches: list[Cache]
    span: Span


class Generator:
    """`vocab_size` is the tokenizer's; the model's may be padded beyond it.

    On a mesh with a `tensor` axis, each chunk's history is split along the sequence.
    """

    def __init__(self, program: Program, weights: Weights, vocab_size: int, chunk: int = 512) -> None:
        self.program, self.weights, self.chunk = program, weights, chunk

        def feed(weights: Weights, tokens: Int[Array, "batch new"], caches: list[Cache], span: Span) -> Cursor:
            model = bind(program.model, weights)
            hidden, caches = model.decode(tokens, caches, span)
            logits = model.head(hidden[:, -1:])[:, 0, :vocab_size]
            return Cursor(logits, caches, Span(span.start + tokens.shape[1], span.padding))

        self.feed = jax.jit(feed, donate_argnums=2)
        self._new_caches = jax.jit(program.model.new_caches, static_argnums=(0, 1))

    def prefill(self, prompts: Sequence[Ids], room: int) -> Cursor:
        """Leaves room for that many more tokens. Lengths are rounded up, so that few shapes compile."""
        check_prompts(prompts, self.program.config.data.context)
        longest, mesh = max(map(len, prompts)), self.program.mesh
        chunk = _round_up(min(self.chunk, _power_of_two(longest)), mesh.shape["tensor"])
        length = _round_up(longest, chunk)
        rows = np.array([[0] * (length - len(ids)) + list(ids) for ids in prompts], np.int32)
        span = Span(jnp.int32(0), jnp.array([length - len(ids) for ids in prompts], jnp.int32))
        with jax.set_mesh(mesh):
            caches = self._new_caches(len(prompts), length + _power_of_two(room))
            for tokens in np.split(rows, length // chunk, axis=1):
                logits, caches, span = self.feed(self.weights, tokens, caches, span)
        return Cursor(logits, caches, span)

    def advance(self, cursor: Cursor, tokens: Int[np.ndarray, " batch"]) -> Cursor:
        with jax.set_mesh(self.program.mesh):
            return self.feed(self.weights, tokens[:, None], cursor.caches, cursor.span)

    def stream(
        self, prompts: Sequence[Ids], count: int, sampling: Sampling = GREEDY, first: int = 0
    ) -> Iterator[list[int]]:
        """The next token of every prompt, `count` times.

        The prompts are numbered from `first`. A sample depends on the seed and that number, and not on the batch.
        """
        cursor, numbers = self.prefill(prompts, count), first + np.arange(len(prompts))
        for step in range(count):
            tokens = np.asarray(choose(sampling, cursor.logits, numbers, step))
            yield tokens.tolist()
            if step + 1 < count:
                cursor = self.advance(cursor, tokens)


def check_prompts(prompts: Sequence[Ids], context: int) -> None:
    for number, ids in enumerate(prompts, 1):
        if not 0 < len(ids) <= context:
            raise UserError(
                f"Prompt {number} has {len(ids)} tokens, with the separator before it. "
                f"The model was trained on a context of {context}, and takes from 1 to that many."
            )


@functools.partial(jax.jit, static_argnums=0)
def choose(sampling: Sampling, logits: Logits, numbers: Int[Array, " batch"], step: int) -> Int[Array, " batch"]:
    if not sampling.temperature:
        return logits.argmax(axis=-1)
    if sampling.top_k:
        least = jax.lax.top_k(logits, min(sampling.top_k, logits.shape[-1]))[0][:, -1:]
        logits = jnp.where(logits >= least, logits, -jnp.inf)
    # Shifted first, and bounded below, so that the smallest temperature is greedy and not NaN.
    scaled = (logits - logits.max(axis=-1, keepdims=True)) / max(sampling.temperature, 1e-30)
    key = jax.random.fold_in(jax.random.key(np.uint32(sampling.seed)), step)
    return jax.vmap(lambda number, row: jax.random.categorical(jax.random.fold_in(key, number), row))(numbers, scaled)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
