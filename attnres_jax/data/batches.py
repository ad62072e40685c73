"""Training and validation batches: which windows they hold, and how those get onto the devices.

A batch is first only a list of window numbers, as `packing` defines them. `load` then reads its tokens.
"""

from collections.abc import Iterator

import grain
import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from attnres_jax.config import DataConfig
from attnres_jax.data import packing
from attnres_jax.data.store import TokenStore
from attnres_jax.records.store import Split

Windows = Int[np.ndarray, " batch"]


def training_windows(store: TokenStore, context: int, batch: int, seed: int) -> grain.MapDataset[Windows]:
    """Returns the windows of every training batch, indexed by step.

    Each epoch is a new shuffle of all windows. A batch depends on the seed and the step alone, so a resumed run needs
    no iterator state.
    """
    windows = grain.MapDataset.range(packing.window_count(store, "train", context))
    epochs = windows.shuffle(seed=seed).repeat()
    return epochs.batch(batch, batch_fn=np.asarray)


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
    row_length = context + 1

    def read_shard(index: tuple[slice, ...] | None) -> Int[np.ndarray, "rows tokens"]:
        rows = index[0] if index else slice(None)
        starts = windows[rows].astype(np.int64) * context
        return store.read(split, starts, row_length)

    return jax.make_array_from_callback((len(windows), row_length), sharding, read_shard)
