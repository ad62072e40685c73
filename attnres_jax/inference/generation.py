"""Decoding with a model's caches: first the prompts in chunks, which is the prefill, and then one token at a time.

This module deals in token ids only. `stopping` decides when a text ends, and `completion` goes from text to text.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from attnres_jax.base.arithmetic import next_power_of_two, round_up
from attnres_jax.base.errors import UserError
from attnres_jax.layers.sublayer import Cache, Span
from attnres_jax.nn.params import Weights, bind
from attnres_jax.training.program import Program

Ids = Sequence[int]
Logits = Float[Array, "batch vocab"]

_LOWEST_TEMPERATURE = 1e-30


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How the next token is chosen from its logits."""

    temperature: float = 0.0
    """The logits are divided by this. At 0 the likeliest token is taken, which is called greedy."""

    top_k: int | None = None
    """If it is set, only this many of the likeliest tokens can be drawn."""

    seed: int = 0
    """Together with a prompt's number, it decides that prompt's sample."""

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"The temperature must be 0 or more, got {self.temperature}.")
        if self.top_k and self.temperature == 0:
            raise UserError("--top-k needs a --temperature above 0.")


GREEDY = Sampling()


class Cursor(NamedTuple):
    """A batch after some tokens. Advancing it uses up its caches, as they are updated in place."""

    logits: Logits
    """The logits of each row's next token."""

    caches: list[Cache]
    """What each sublayer keeps of the tokens so far."""

    span: Span
    """Where in the caches the next token goes."""


class Generator:
    """Continues batches of prompts with one model.

    On a mesh with a `tensor` axis, each chunk's history is split along the sequence.

    Args:
        program: The model and its mesh.
        weights: The model's weights, on that mesh.
        vocab_size: The size of the tokenizer's vocabulary. The model's may be padded beyond it.
        chunk: How many tokens of a prompt the model takes at a time.
    """

    def __init__(self, program: Program, weights: Weights, vocab_size: int, chunk: int = 512) -> None:
        self.program = program
        self.weights = weights
        self.chunk = chunk

        def feed(weights: Weights, tokens: Int[Array, "batch new"], caches: list[Cache], span: Span) -> Cursor:
            model = bind(program.model, weights)
            hidden, caches = model.decode(tokens, caches, span)
            last_hidden = hidden[:, -1:]
            logits = model.head(last_hidden)[:, 0, :vocab_size]
            return Cursor(logits, caches, Span(span.start + tokens.shape[1], span.padding))

        # The caches are donated, so that a token updates them without a copy.
        self.feed = jax.jit(feed, donate_argnums=2)
        self._new_caches = jax.jit(program.model.new_caches, static_argnums=(0, 1))

    def prefill(self, prompts: Sequence[Ids], room: int) -> Cursor:
        """Reads the prompts into new caches, which have room for at least `room` more tokens.

        All lengths are rounded up, so that few shapes compile.
        """
        check_prompts(prompts, self.program.config.data.context)
        mesh = self.program.mesh
        longest = max(len(prompt) for prompt in prompts)
        chunk = min(self.chunk, next_power_of_two(longest))
        chunk = round_up(chunk, mesh.shape["tensor"])
        length = round_up(longest, chunk)

        # Prompts are padded on the left, so that all of them end in the same slot.
        padding = [length - len(prompt) for prompt in prompts]
        rows = np.zeros((len(prompts), length), np.int32)
        for row, start, prompt in zip(rows, padding, prompts, strict=True):
            row[start:] = prompt

        span = Span(jnp.int32(0), jnp.array(padding, jnp.int32))
        with jax.set_mesh(mesh):
            caches = self._new_caches(len(prompts), length + next_power_of_two(room))
            for tokens in np.split(rows, length // chunk, axis=1):
                logits, caches, span = self.feed(self.weights, tokens, caches, span)
        return Cursor(logits, caches, span)

    def advance(self, cursor: Cursor, tokens: Int[np.ndarray, " batch"]) -> Cursor:
        """Reads one more token of each row. The old cursor cannot be used again."""
        with jax.set_mesh(self.program.mesh):
            return self.feed(self.weights, tokens[:, None], cursor.caches, cursor.span)

    def stream(
        self, prompts: Sequence[Ids], count: int, sampling: Sampling = GREEDY, first: int = 0
    ) -> Iterator[list[int]]:
        """Yields the next token of every prompt, and computes no step before it is asked for.

        Args:
            prompts: One batch of prompts, whose lengths may differ.
            count: The number of steps.
            sampling: How each token is chosen.
            first: The number of the first prompt. A sample depends on the seed and on its prompt's number, and not
                on the rest of the batch.
        """
        cursor = self.prefill(prompts, count)
        numbers = first + np.arange(len(prompts))
        for step in range(count):
            tokens = np.asarray(choose(sampling, cursor.logits, numbers, step))
            yield tokens.tolist()
            if step + 1 < count:
                cursor = self.advance(cursor, tokens)


def check_prompts(prompts: Sequence[Ids], context: int) -> None:
    """Raises a `UserError` if a prompt has no tokens, or more than the context."""
    for number, prompt in enumerate(prompts, 1):
        if not 0 < len(prompt) <= context:
            raise UserError(
                f"Prompt {number} has {len(prompt)} tokens, with the separator before it. "
                f"The model was trained on a context of {context}, and takes from 1 to that many."
            )


@functools.partial(jax.jit, static_argnums=0)
def choose(
    sampling: Sampling, logits: Logits, numbers: Int[Array, " batch"], step: Int[Array, ""]
) -> Int[Array, " batch"]:
    """Returns each row's next token. Its random key follows from the seed, the step and the number of its prompt."""
    if sampling.temperature == 0:
        return logits.argmax(axis=-1)
    if sampling.top_k:
        largest, _ = jax.lax.top_k(logits, min(sampling.top_k, logits.shape[-1]))
        logits = jnp.where(logits >= largest[:, -1:], logits, -jnp.inf)
    # The shift comes first and the divisor is bounded, so that the smallest temperature is greedy and not NaN.
    shifted = logits - logits.max(axis=-1, keepdims=True)
    scaled = shifted / max(sampling.temperature, _LOWEST_TEMPERATURE)
    step_key = jax.random.fold_in(jax.random.key(np.uint32(sampling.seed)), step)

    def draw(number: Int[Array, ""], row: Float[Array, " vocab"]) -> Int[Array, ""]:
        return jax.random.categorical(jax.random.fold_in(step_key, number), row)

    return jax.vmap(draw)(numbers, scaled)
