"""Scoring and continuing token sequences with a trained model. Every call is a whole forward pass."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from attnres_jax.errors import UserError
from attnres_jax.model import Decoder
from attnres_jax.params import Weights, bind

type Ids = Sequence[int]


class Predictor:
    """`vocab_size` is the tokenizer's; the model's may be padded beyond it."""

    def __init__(self, model: Decoder, weights: Weights, context: int, vocab_size: int, batch: int) -> None:
        self.weights, self.context, self.batch = weights, context, batch

        def score(
            weights: Weights, rows: Int[Array, "batch time+1"]
        ) -> tuple[Float[Array, "batch time"], Bool[Array, "batch time"]]:
            bound = bind(model, weights)
            hidden, targets = bound.hidden(rows[:, :-1])[0], rows[:, 1:]
            best = jax.lax.map(lambda row: bound.head(row)[:, :vocab_size].argmax(axis=-1), hidden)
            return -bound.head.cross_entropy(hidden, targets), best == targets

        def next_token(weights: Weights, rows: Int[Array, "batch time"], lengths: Int[Array, " batch"]) -> Array:
            bound = bind(model, weights)
            last = bound.hidden(rows)[0][jnp.arange(len(rows)), lengths - 1]
            return bound.head(last)[:, :vocab_size].argmax(axis=-1)

        self._score, self._next_token = jax.jit(score), jax.jit(next_token)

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
            scores = jax.device_get(self._score(self.weights, self._padded([ids for _, ids, _ in group], extra=1)))
            for (number, ids, count), log_probabilities, is_best in zip(group, *scores, strict=False):
                scored = slice(len(ids) - 1 - count, len(ids) - 1)
                totals[number] += float(log_probabilities[scored].sum(dtype=np.float64))
                greedy[number] &= bool(is_best[scored].all())
        return list(zip(totals, greedy, strict=True))

    def generate(self, prompts: Sequence[Ids], is_complete: Callable[[int, Ids], bool]) -> list[list[int]]:
        """Greedy, until `is_complete(prompt's number, new tokens)`. Only the last `context` tokens are seen."""
        new: list[list[int]] = [[] for _ in prompts]
        waiting = [number for number in range(len(prompts)) if not is_complete(number, [])]
        while waiting:
            active = waiting[: self.batch]
            seen = [[*prompts[number], *new[number]][-self.context :] for number in active]
            lengths = np.resize([len(ids) for ids in seen], self.batch)
            tokens = self._next_token(self.weights, self._padded(seen, extra=0), lengths).tolist()
            for number, token in zip(active, tokens, strict=False):
                new[number].append(token)
            waiting = [number for number in active if not is_complete(number, new[number])] + waiting[self.batch :]
        return new

    def _padded(self, sequences: Sequence[Ids], extra: int) -> Int[np.ndarray, "batch time"]:
        """On the right, where a causal model cannot see it, and to a power of two, so that few shapes compile."""
        length = min(max(1 << (max(map(len, sequences)) - extra - 1).bit_length(), 64), self.context)
        rows = np.zeros((self.batch, length + extra), np.int32)
        for row, ids in zip(rows, sequences, strict=False):
            row[: len(ids)] = ids
        return rows
