"""Training and validation batches: which windows they hold, and how those get onto the devices.

A batch is first only a list of window numbers, as `packing` defines them. `load` then reads its tokens.

A seed visits the training windows in one endless sequence, of which each epoch is a shuffle. That is Grain's
`index_shuffle`, with two faults mended. Neither shows before the last window of the first epoch, so only the runs that
get that far have the mended order in their identity.
"""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator
from typing import cast

import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from attnres_jax.config import DataConfig
from attnres_jax.data import packing
from attnres_jax.data.mixture import Corpus, Mixture
from attnres_jax.data.store import TokenStore
from attnres_jax.records.store import Split

Windows = Int[np.ndarray, " batch"]


# This name enters the identity of the runs that the mends affect.
ORDER = "independent-epochs-1"
# Grain's cipher works on an even number of bits, and on at least this many.
_LEAST_CIPHER_BITS = 16
_CIPHER_ROUNDS = 4
# A run's seed is always below this.
_FIRST_DERIVED_SEED = 2**31
_ENDLESS = 2**48


@dataclasses.dataclass(frozen=True)
class TrainingWindows:
    """The windows of every training batch, indexed by step."""

    at: Callable[[range], list[int]]
    """Gives the windows at some positions of the endless sequence."""

    batch: int
    skip: int

    def __getitem__(self, step: int) -> Windows:
        first = self.skip + step * self.batch
        return np.array(self.at(range(first, first + self.batch)), np.int64)


def training_windows(store: Corpus, context: int, batch: int, seed: int, skip: int = 0) -> TrainingWindows:
    """Returns the windows of every training batch, indexed by step.

    A batch depends on the seed and the step alone, so a resumed run needs no iterator state.

    Args:
        store: The corpus.
        context: The number of inputs in a window.
        batch: The number of windows in a step.
        seed: It decides the order.
        skip: How many windows of that order were seen already, by the runs that this one continues.
    """
    if isinstance(store, Mixture):
        return TrainingWindows(_mixed_order(store, seed), batch, skip)
    count = packing.window_count(store, "train", context)
    return TrainingWindows(functools.partial(windows_at, count=count, seed=seed), batch, skip)


def validation_windows(
    store: TokenStore, data: DataConfig, batch: int
) -> Iterator[tuple[Windows, Bool[np.ndarray, " batch"]]]:
    """Yields the validation set in full batches, each with a mask of the rows that are not padding."""
    windows = packing.evaluation_windows(store, data)
    for start in range(0, len(windows), batch):
        chosen = windows[start : start + batch]
        padded = np.resize(chosen, batch)
        is_real = np.arange(batch) < len(chosen)
        yield padded, is_real


def load(
    store: Corpus, split: Split, windows: Windows, context: int, sharding: jax.sharding.Sharding
) -> Int[Array, "batch tokens"]:
    """Reads a batch onto the devices. Each host reads only the rows that its own devices hold.

    Args:
        store: The corpus.
        split: The split that the windows are counted in.
        windows: The number of each row's window.
        context: The number of inputs in a window.
        sharding: How the rows are spread over the devices.

    Returns:
        Token ids, `context + 1` in each row, as the targets are the inputs shifted by one.
    """
    shape = (len(windows), context + 1)
    is_held_here = np.zeros(len(windows), bool)
    for index in sharding.addressable_devices_indices_map(shape).values():
        is_held_here[index[0] if index else slice(None)] = True

    # All of this host's rows are read at once, since in a bucket each call is a round trip.
    distinct, position = np.unique(windows[is_held_here], return_inverse=True)
    tokens = np.empty(shape, np.int32)
    tokens[is_held_here] = store.read(split, distinct.astype(np.int64) * context, context + 1)[position]
    return jax.make_array_from_callback(shape, sharding, tokens.__getitem__)


def windows_at(positions: range, count: int, seed: int) -> list[int]:
    """Returns the windows at these positions of the sequence, for a split of `count` windows."""
    from grain.experimental import index_shuffle  # It is slow to import, and planning does without it.

    last = count - 1
    is_last_left_out = _overflows_cipher(last)
    windows = []
    for position in positions:
        epoch, index = divmod(position, count)
        if index == last and is_last_left_out:
            windows.append(last)
        else:
            windows.append(index_shuffle(index, last, _seed_of_epoch(seed, epoch), _CIPHER_ROUNDS))
    return windows


def identity_entries(store: Corpus, context: int, windows: int) -> dict[str, str]:
    """Returns what the order adds to a run's identity, which is nothing if its batches are those of Grain's shuffle.

    Args:
        store: The corpus.
        context: The number of inputs in a window.
        windows: How far along the sequence the run ends: the windows that it skips, plus its steps times its batch.
    """
    if isinstance(store, Mixture):
        return {}  # It has only ever had the mended order.
    count = packing.window_count(store, "train", context)
    unchanged = count - 1 if _overflows_cipher(count - 1) else count
    return {"data.order": ORDER} if windows > unchanged else {}


def _mixed_order(mixture: Mixture, seed: int) -> Callable[[range], list[int]]:
    """Grain deals the positions out to the corpora in a fixed rotation. Each corpus has its own endless sequence."""
    from grain import MapDataset

    def sequence(first: int, end: int) -> MapDataset[int]:
        own_positions = MapDataset.range(_ENDLESS)
        return own_positions.map(
            lambda position: first + windows_at(range(position, position + 1), end - first, seed)[0]
        )

    # Grain would cut the weights down to whole numbers, with 100 for the least. Rounding them is nearer.
    least = min(part.share for part in mixture.parts)
    weights = [round(100 * part.share / least) for part in mixture.parts]
    mixed = MapDataset.mix(
        [sequence(*bounds) for bounds in itertools.pairwise(mixture.first_windows.tolist())], weights
    )
    return lambda positions: [cast(int, mixed[position]) for position in positions]


def _seed_of_epoch(seed: int, epoch: int) -> int:
    """Grain adds the epoch to the seed, which makes the second epoch of seed 0 the first of seed 1."""
    if epoch == 0:
        return seed
    digest = hashlib.sha256(f"{seed}:{epoch}".encode()).digest()
    return _FIRST_DERIVED_SEED + int.from_bytes(digest) % _FIRST_DERIVED_SEED


def _overflows_cipher(last: int) -> bool:
    """Tells whether Grain never returns the index `last`, and repeats the epoch's first window in the last place.

    It gives its cipher ceil(log2(last)) bits, rounded up to an even number. That is one too few for a power of four.
    """
    bits = last.bit_length() - 1
    return bits >= _LEAST_CIPHER_BITS and bits % 2 == 0 and last == 2**bits
