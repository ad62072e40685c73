"""Training and validation batches: which windows they hold, and how those get onto the devices.

A batch is first only a list of window numbers, as `packing` defines them. `load` then reads its tokens.
"""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from attnres_jax.config import DataConfig
from attnres_jax.data import order, packing
from attnres_jax.data.store import TokenStore
from attnres_jax.records.store import Split

Windows = Int[np.ndarray, " batch"]


@dataclasses.dataclass(frozen=True)
class TrainingWindows:
    """The windows of every training batch, indexed by step."""

    count: int
    batch: int
    seed: int
    skip: int

    def __getitem__(self, step: int) -> Windows:
        first = self.skip + step * self.batch
        return np.array(order.windows_at(range(first, first + self.batch), self.count, self.seed), np.int64)


def training_windows(store: TokenStore, context: int, batch: int, seed: int, skip: int = 0) -> TrainingWindows:
    """Returns the windows of every training batch, indexed by step.

    A batch depends on the seed and the step alone, so a resumed run needs no iterator state.

    Args:
        store: The corpus.
        context: The number of inputs in a window.
        batch: The number of windows in a step.
        seed: It decides the order.
        skip: How many windows of that order were seen already, by the runs that this one continues.
    """
    return TrainingWindows(packing.window_count(store, "train", context), batch, seed, skip)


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
    store: TokenStore, split: Split, windows: Windows, context: int, sharding: jax.sharding.Sharding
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
