"""Scoring and continuing token sequences of any length, as benchmarks ask of a model.

Every batch is padded to the same number of rows, and to one of a few lengths, so that few shapes compile.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from attnres_jax.base.arithmetic import next_power_of_two
from attnres_jax.base.errors import UserError
from attnres_jax.inference.generation import Continuation, Generator, Ids, extend_until_stopped
from attnres_jax.nn.params import Weights, bind
from attnres_jax.training.program import Program

# After this many tokens a batch is formed anew, so that waiting prompts take the places of those that have ended.
_TOKENS_PER_PREFILL = 256
_SHORTEST_ROW = 64


class Likelihood(NamedTuple):
    """How well a continuation follows its prompt."""

    log_probability: float
    """The sum over its tokens, in nats."""

    is_greedy: bool
    """Whether greedy decoding would write exactly this continuation."""


class _Window(NamedTuple):
    """A part of a text that fits the context. Only its last tokens are scored, and the others lead up to them."""

    pair: int
    tokens: Ids
    scored: int


class Predictor:
    """Answers a benchmark's two questions: how likely a continuation is, and what the model would write.

    Args:
        program: The model and its mesh.
        weights: The model's weights, on that mesh.
        vocab_size: The size of the tokenizer's vocabulary. The model's may be padded beyond it.
        batch: How many sequences the model takes at a time.
    """

    def __init__(self, program: Program, weights: Weights, vocab_size: int, batch: int) -> None:
        self.weights = weights
        self.context = program.config.data.context
        self.batch = batch
        self.generator = Generator(program, weights, vocab_size)

        def score(
            weights: Weights, rows: Int[Array, "batch tokens"]
        ) -> tuple[Float[Array, "batch time"], Bool[Array, "batch time"]]:
            model = bind(program.model, weights)
            hidden, _ = model.hidden(rows[:, :-1])
            targets = rows[:, 1:]
            # One row at a time, so that the logits of the whole batch never exist at once.
            likeliest = jax.lax.map(lambda row: model.output(row[None])[0, :, :vocab_size].argmax(axis=-1), hidden)
            return -model.output.cross_entropy(hidden, targets), likeliest == targets

        self._score = jax.jit(score)

    def log_likelihoods(self, pairs: Sequence[tuple[Ids, Ids]]) -> list[Likelihood]:
        """Returns the likelihood of the continuation in each pair of a prompt and a continuation.

        A continuation that is longer than the context is scored in windows, each after as much as fits before it.
        """
        windows = list(self._windows(pairs))
        totals = [0.0] * len(pairs)
        is_greedy = [True] * len(pairs)
        for first in range(0, len(windows), self.batch):
            group = windows[first : first + self.batch]
            rows = self._padded([window.tokens for window in group])
            log_probabilities, is_likeliest = jax.device_get(self._score(self.weights, rows))
            for row, window in enumerate(group):
                targets = len(window.tokens) - 1
                scored = slice(targets - window.scored, targets)
                totals[window.pair] += float(log_probabilities[row, scored].sum(dtype=np.float64))
                is_greedy[window.pair] &= bool(is_likeliest[row, scored].all())
        return [Likelihood(total, greedy) for total, greedy in zip(totals, is_greedy, strict=True)]

    def generate(self, continuations: Sequence[Continuation]) -> None:
        """Extends each text greedily until it stops. The model sees only the last `context` tokens of a text."""
        waiting = _unfinished(continuations)
        while waiting:
            group = waiting[: self.batch]
            seen = [[*text.prompt, *text.tokens][-self.context :] for text in group]
            # Once a text fills the context its window slides, and the caches start anew for every token.
            room = self.context + 1 - max(len(tokens) for tokens in seen)
            padding = [seen[0]] * (self.batch - len(seen))
            extend_until_stopped(group, self.generator.stream(seen + padding, min(room, _TOKENS_PER_PREFILL)))
            waiting = _unfinished(group) + waiting[self.batch :]

    def _windows(self, pairs: Sequence[tuple[Ids, Ids]]) -> Iterator[_Window]:
        for number, (prompt, continuation) in enumerate(pairs):
            if not prompt:
                raise UserError("A continuation needs at least one token before it.")
            whole = [*prompt, *continuation]
            for first_scored in range(len(prompt), len(whole), self.context):
                end = min(first_scored + self.context, len(whole))
                start = max(end - (self.context + 1), 0)
                yield _Window(number, whole[start:end], scored=end - first_scored)

    def _padded(self, sequences: Sequence[Ids]) -> Int[np.ndarray, "batch tokens"]:
        """Pads on the right, where a causal model cannot see it."""
        inputs = max(len(tokens) for tokens in sequences) - 1
        inputs = max(next_power_of_two(inputs), _SHORTEST_ROW)
        inputs = min(inputs, self.context)
        rows = np.zeros((self.batch, inputs + 1), np.int32)
        for row, tokens in enumerate(sequences):
            rows[row, : len(tokens)] = tokens
        return rows


def _unfinished(continuations: Sequence[Continuation]) -> list[Continuation]:
    return [continuation for continuation in continuations if continuation.stop is None]
