"""Decoding with a model's caches: first the prompts in chunks, and then one token at a time until a text ends.

`completion.py` goes from text to text.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from attnres_jax.base.arithmetic import next_power_of_two, round_up
from attnres_jax.base.errors import UserError
from attnres_jax.data.tokenizers import Tokenizer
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
            logits = model.output(last_hidden)[:, 0, :vocab_size]
            return Cursor(logits, caches, Span(span.start + tokens.shape[1], span.padding))

        # The caches are donated, so that a token updates them without a copy.
        self.feed = jax.jit(feed, donate_argnums=2)
        self._new_caches = jax.jit(program.model.new_caches, static_argnums=(0, 1))

    def prefill(self, prompts: Sequence[Ids], room: int) -> Cursor:
        """Reads the prompts into new caches, which have room for at least `room` more tokens.

        All lengths are rounded up, so that few shapes compile.
        """
        check_prompts(prompts, self.program.config.data.context)
        model = self.program.model
        if model.masks_documents:
            prompts = [_last_document(prompt, model.separator) for prompt in prompts]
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


def _last_document(prompt: Ids, separator: int | None) -> Ids:
    """A model that masks its documents sees nothing before the last separator."""
    starts = [place for place, token in enumerate(prompt) if token == separator]
    return prompt[max(starts, default=0) :]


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


class StopReason(enum.StrEnum):
    """Why a text ended. Where several reasons hold at once, the one that stands first here is given."""

    SEPARATOR = "separator"
    """The model ended the document. The separator is not a part of the text."""

    STOP_STRING = "stop_string"
    """The text came to hold one of the stop strings, and is cut before it."""

    MAX_NEW_TOKENS = "max_new_tokens"
    """It has as many tokens as were asked for."""

    CONTEXT = "context"
    """For one more token, the model would have to read more than the context that it was trained on."""


@dataclasses.dataclass(frozen=True)
class StopRule:
    """The limits of one text. A separator ends it in any case."""

    max_new_tokens: int

    context: int | None = None
    """The most tokens that the model may read. It is None if the caller slides the context along the text."""

    stop_strings: Sequence[str] = ()
    """Strings that end the text, even if they span several tokens. An empty one is ignored."""


class Continuation:
    """The tokens that have been generated after one prompt, and why they ended.

    Attributes:
        tokens: The new tokens, without a separator.
        stop: The reason why it ended, or None while it goes on.
    """

    def __init__(self, prompt: Sequence[int], rule: StopRule, tokenizer: Tokenizer) -> None:
        self.prompt = prompt
        self.tokens: list[int] = []
        self._rule = rule
        self._tokenizer = tokenizer
        self.stop = self._reason_to_stop()

    @property
    def most_tokens(self) -> int:
        """The number of new tokens at which it ends at the latest."""
        if self._rule.context is None:
            return self._rule.max_new_tokens
        # The last token is only predicted and never read, so it needs no place in the context.
        room = self._rule.context + 1 - len(self.prompt)
        return min(self._rule.max_new_tokens, room)

    @property
    def text(self) -> str:
        """The new tokens as text, up to the first stop string."""
        text = self._tokenizer.decode(self.tokens)
        return text[: self._find_stop_string(text)]

    def add(self, token: int) -> None:
        """Takes the model's next token. A text that has ended ignores it, as the rest of its batch may go on."""
        if self.stop is not None:
            return
        if token == self._tokenizer.vocabulary.separator:
            self.stop = StopReason.SEPARATOR
            return
        self.tokens.append(token)
        self.stop = self._reason_to_stop()

    def _reason_to_stop(self) -> StopReason | None:
        if self._rule.stop_strings:
            text = self._tokenizer.decode(self.tokens)
            if self._find_stop_string(text) is not None:
                return StopReason.STOP_STRING
        if len(self.tokens) >= self._rule.max_new_tokens:
            return StopReason.MAX_NEW_TOKENS
        if len(self.tokens) >= self.most_tokens:
            return StopReason.CONTEXT
        return None

    def _find_stop_string(self, text: str) -> int | None:
        starts = [text.index(string) for string in self._rule.stop_strings if string and string in text]
        return min(starts, default=None)


def extend_until_stopped(batch: Sequence[Continuation], stream: Iterable[Sequence[int]]) -> None:
    """Hands each text its tokens from `stream`, and asks for no more once all texts have ended.

    Args:
        batch: The texts that are generated together.
        stream: At each step, the next token of every text. Rows beyond the texts are padding, and are ignored.
    """
    for tokens in stream:
        for continuation, token in zip(batch, tokens, strict=False):
            continuation.add(token)
        if all(continuation.stop is not None for continuation in batch):
            return
