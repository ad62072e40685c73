"""How a split's tokens are cut into windows, and the fingerprints of what a run sees.

Documents are joined end to end. Window i is tokens [i T, (i + 1) T]: T inputs, and T targets shifted by one.
"""

import hashlib

import numpy as np
from jaxtyping import Int

from attnres_jax.base.errors import UserError
from attnres_jax.config import DataConfig
from attnres_jax.data.store import SPLITS, Split, TokenStore

PACKING = "joined-windows-1"  # Change it with the rules of this file.


def window_count(store: TokenStore, split: Split, context: int) -> int:
    return (store.lengths[split] - 1) // context


def check_length(store: TokenStore, data: DataConfig) -> None:
    for split in SPLITS:
        if window_count(store, split, data.context) < 1:
            raise UserError(
                f"data.corpus: {data.corpus} is too small. Its {split} split has {store.lengths[split]} "
                f"tokens, and one window of context {data.context} needs {data.context + 1}."
            )


def evaluation_windows(store: TokenStore, data: DataConfig) -> Int[np.ndarray, " windows"]:
    """Evenly spaced over the validation split, whatever the seed and the batch size."""
    available = window_count(store, "validation", data.context)
    count = min(available, data.eval_tokens // data.context)
    return np.arange(count, dtype=np.int64) * available // count


def fingerprints(store: TokenStore, data: DataConfig) -> dict[str, str]:
    packing = f"{PACKING}:{data.context}"
    evaluation = f"{store.digests['validation']}:{packing}:{len(evaluation_windows(store, data))}"
    return {
        "corpus": store.digests["train"][:16],
        "tokenizer": store.vocabulary.fingerprint[:16],
        "packing": hashlib.sha256(packing.encode()).hexdigest()[:16],
        "eval_set": hashlib.sha256(evaluation.encode()).hexdigest()[:16],
    }
