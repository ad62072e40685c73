"""Scoring and continuing token sequences with a trained model."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from attnres_jax.base.errors import UserError
from attnres_jax.inference.generation import Generator, Ids
from attnres_jax.nn.params import Weights, bind
from attnres_jax.training.program import Program

_TOKENS_PER_PREFILL = 256


class Predictor:
    """`vocab_size` is the tokenizer's; the model's may be padded beyond it."""

    def __init__(self, program: Program, weights: Weights, vocab_size: int, batch: int) -> None:
        self.weights, self.context, self.batch = weights, program.config.data.context, batch
        self.generator = Generator(program, weights, vocab_size)

        def score(
            weights: Weights, rows: Int[Array, "batch time+1"]
        ) -> tuple[Float[Array, "batch time"], Bool[Array, "batch time"]]:
            bound = bind(program.model, weights)
            hidden, targets = bound.hidden(rows[:, :-1])[0], rows[:, 1:]
            best = jax.lax.map(lambda row: bound.head(row)[:, :vocab_size].argmax(axis=-1), hidden)
            return -bound.head.cross_entropy(hidden, targets), best == targets

        self._score = jax.jit(score)

    def log_likelihoods(self, pairs: Sequence[tuple[Ids, Ids]]) -> list[tuple[float, bool]]:
        """Of each continuation after its prompt, and whether greedy decoding would give it.

        A continuation longer than the context is scored in windows, each after as much as fits before it.
        """
        windows = []
        for number, (prompt, continuation) in enumerate(pairs):
            if not prompt:
                raise UserError("A continuation needs at least one token before it.")
            whole = [*prompt, *continuation]
            for start in range(len(prompt), len(whole), self.context):
                end = min(start + self.context, len(whole))
                windows.append((number, whole[max(end - self.context - 1, 0) : end], end - start))
        totals, greedy = [0.0] * len(pairs), [True] * len(pairs)
        for first in range(0, len(windows), self.batch):
            group = windows[first : first + self.batch]
            scores = jax.device_get(self._score(self.weights, self._padded([ids for _, ids, _ in group])))
            for (number, ids, count), log_probabilities, is_best in zip(group, *scores, strict=False):
                scored = slice(len(ids) - 1 - count, len(ids) - 1)
                totals[number] += float(log_probabilities[scored].sum(dtype=np.float64))
                greedy[number] &= bool(is_best[scored].all())
        return list(zip(totals, greedy, strict=True))

    def generate(self, prompts: Sequence[Ids], is_complete: Callable[[int, Ids], bool]) -> list[list[int]]:
        """Greedy, until `is_complete(prompt's number, new tokens)`. Only the last `context` tokens are seen."""
        new: list[list[int]] = [[] for _ in prompts]
        waiting = [number for number in range(len(prompts)) if not is_complete(number, [])]
        while active := waiting[: self.batch]:
            # Once a text fills the context its window slides, and the caches start anew for every token.
            seen = [[*prompts[number], *new[number]][-self.context :] for number in active]
            count = min(self.context + 1 - max(map(len, seen)), _TOKENS_PER_PREFILL)
            unfinished = set(active)
            for tokens in self.generator.stream(seen + seen[:1] * (self.batch - len(seen)), count):
                for number, token in zip(active, tokens, strict=False):
                    new[number] += [token] * (number in unfinished)
                if not (unfinished := {number for number in unfinished if not is_complete(number, new[number])}):
                    break
            waiting = sorted(unfinished) + waiting[self.batch :]
        return new

    def _padded(self, sequences: Sequence[Ids]) -> Int[np.ndarray, "batch time+1"]:
        """On the right, where a causal model cannot see it, and to a power of two, so that few shapes compile."""
        length = min(max(1 << (max(map(len, sequences)) - 2).bit_length(), 64), self.context)
        rows = np.zeros((self.batch, length + 1), np.int32)
        for row, ids in zip(rows, sequences, strict=False):
            row[: len(ids)] = ids
        return rows
