"""Validation losses, and the rule by which a run that ends on a finite loss has still diverged."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from attnres_jax.data import batches, packing
from attnres_jax.data.mixture import Corpus, parts_of
from attnres_jax.data.prefetch import Prefetcher
from attnres_jax.data.store import TokenStore
from attnres_jax.nn.params import Weights
from attnres_jax.nn.stats import Stats
from attnres_jax.training.program import ByPosition, Program

# A run has diverged if its validation loss ends above this multiple of its own at step 0.
DIVERGENCE_RATIO = 1.1


class _Evaluated(NamedTuple):
    summed_loss: ByPosition
    magnitudes: Stats


class Validator:
    """Evaluates weights on the validation split of a corpus, and calls `on_batch` for each batch."""

    def __init__(self, program: Program, corpus: Corpus, on_batch: Callable[[], None] = lambda: None) -> None:
        self._program = program
        self._parts = parts_of(corpus)
        self._on_batch = on_batch
        self._data = program.config.data
        self._eval_step = program.compiled_steps().evaluate

    def losses(self, weights: Weights) -> tuple[float, dict[str, float]]:
        """Returns the mean loss in nats per token, which may not be finite, and that of each corpus of a mixture."""
        by_name = {part.name: float(self._by_position(weights, part.store).mean()) for part in self._parts}
        weighted = sum(part.share * by_name[part.name] for part in self._parts)
        return weighted, by_name if len(by_name) > 1 else {}

    def loss_by_position(self, weights: Weights) -> Float[np.ndarray, " time"]:
        """Returns the mean loss at each position of the context."""
        return np.sum([part.share * self._by_position(weights, part.store) for part in self._parts], axis=0)

    def loss_if_below(self, weights: Weights, limit: float) -> float | None:
        """Returns the mean loss if it is below `limit`, and else None, often after a small part of the batches."""
        total = 0.0
        for part in self._parts:
            for batch in self._batches(weights, part.store):
                total += part.share * float(np.sum(jax.device_get(batch.summed_loss))) / self._tokens(part.store)
                # No token's loss is negative, so the rest could only add to it.
                if not total < limit:
                    return None
        return total

    def magnitudes(self, weights: Weights) -> Stats:
        """Returns the magnitudes by sublayer, on the first batch."""
        heaviest = max(self._parts, key=lambda part: part.share)
        return jax.device_get(next(self._batches(weights, heaviest.store, most=1)).magnitudes)

    def _by_position(self, weights: Weights, store: TokenStore) -> Float[np.ndarray, " time"]:
        sums: list[ByPosition] = []
        for batch in self._batches(weights, store):
            if sums:
                jax.block_until_ready(sums[-1])  # One batch ahead of the device, as in training.
            sums.append(batch.summed_loss)
        return np.sum(jax.device_get(sums), axis=0, dtype=np.float64) * self._data.context / self._tokens(store)

    def _tokens(self, store: TokenStore) -> int:
        return len(packing.evaluation_windows(store, self._data)) * self._data.context

    def _batches(self, weights: Weights, store: TokenStore, most: int | None = None) -> Iterator[_Evaluated]:
        layout = self._program.batch_sharding

        def load(rows: tuple[batches.Windows, Bool[np.ndarray, " batch"]]) -> tuple[jax.Array, jax.Array]:
            windows, is_real = rows
            batch = batches.load(store, "validation", windows, self._data.context, layout)
            return batch, jax.make_array_from_callback(is_real.shape, layout, is_real.__getitem__)

        all_rows = batches.validation_windows(store, self._data, self._program.rows_per_pass)
        with contextlib.closing(Prefetcher(load, itertools.islice(all_rows, most))) as loader:
            for batch, mask in loader:
                yield _Evaluated(*self._eval_step(weights, batch, mask))
                self._on_batch()


def explain_rise(validator: Validator, starting_weights: Weights, final_loss: float) -> str | None:
    """Says so if a run's validation loss has ended too far above that of its starting weights, on the same tokens."""
    starting_loss = validator.loss_if_below(starting_weights, final_loss / DIVERGENCE_RATIO)
    if starting_loss is None:
        return None
    return (
        f"its validation loss ended at {final_loss:.4g}, more than {DIVERGENCE_RATIO - 1:.0%} above its "
        f"{starting_loss:.4g} at step 0"
    )
