"""Training and validation batches."""

from collections.abc import Iterator

import grain
import numpy as np
from jaxtyping import Bool, Int

from attnres_jax.config import DataConfig
from attnres_jax.data import packing
from attnres_jax.data.store import TokenStore

type Batch = Int[np.ndarray, "batch context+1"]


def training_batches(store: TokenStore, context: int, batch: int, seed: int) -> grain.MapDataset[Batch]:
    """Indexed by step, so a resumed run needs no iterator state. Each epoch is a new global shuffle."""
    tokens = store.tokens("train")
    windows = grain.MapDataset.range(packing.window_count(store, "train", context))
    shuffled = windows.shuffle(seed=seed).repeat()
    return shuffled.batch(batch, batch_fn=np.asarray).map(lambda ids: packing.gather(tokens, ids, context))


def validation_batches(
    store: TokenStore, data: DataConfig, batch: int
) -> Iterator[tuple[Batch, Bool[np.ndarray, " batch"]]]:
    """Full batches, each with a mask of the rows that are not padding."""
    tokens = store.tokens("validation")
    windows = packing.evaluation_windows(store, data)
    for start in range(0, len(windows), batch):
        chosen = windows[start : start + batch]
        yield packing.gather(tokens, np.resize(chosen, batch), data.context), np.arange(batch) < len(chosen)
