"""Training and validation batches: which windows they hold, and getting those onto the devices."""

from collections.abc import Iterator

import grain
import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from attnres_jax.config import DataConfig
from attnres_jax.data import packing
from attnres_jax.data.store import Split, TokenStore

type Windows = Int[np.ndarray, " batch"]


def training_windows(store: TokenStore, context: int, batch: int, seed: int) -> grain.MapDataset[Windows]:
    """Indexed by step, so a resumed run needs no iterator state. Each epoch is a new global shuffle."""
    windows = grain.MapDataset.range(packing.window_count(store, "train", context))
    return windows.shuffle(seed=seed).repeat().batch(batch, batch_fn=np.asarray)


def validation_windows(
    store: TokenStore, data: DataConfig, batch: int
) -> Iterator[tuple[Windows, Bool[np.ndarray, " batch"]]]:
    """Full batches, each with a mask of the rows that are not padding."""
    windows = packing.evaluation_windows(store, data)
    for start in range(0, len(windows), batch):
        chosen = windows[start : start + batch]
        yield np.resize(chosen, batch), np.arange(batch) < len(chosen)


def load(
    store: TokenStore, split: Split, windows: Windows, context: int, sharding: jax.sharding.Sharding
) -> Int[Array, "batch context+1"]:
    """Each host reads only the rows that its own devices hold."""

    def rows(index: tuple[slice, ...] | None) -> Int[np.ndarray, "rows context+1"]:
        return store.read(split, windows[index[0] if index else slice(None)].astype(np.int64) * context, context + 1)

    return jax.make_array_from_callback((len(windows), context + 1), sharding, rows)
