"""How a split's tokens are cut into windows, and the fingerprints of what a run sees.

Documents are joined end to end. With a context of T, window i runs from token i T to token (i + 1) T, both included:
it holds T inputs, and T targets that are shifted by one.
"""

import hashlib

import numpy as np
from jaxtyping import Int

from attnres_jax.base.errors import UserError
from attnres_jax.config import DataConfig
from attnres_jax.data.store import TokenStore
from attnres_jax.data.tokenizers import Tokenizer
from attnres_jax.records.store import SPLITS, Split

# This name enters every run's identity. Change it whenever the rules of this file change.
PACKING = "joined-windows-1"
_FINGERPRINT_DIGITS = 16


def window_count(store: TokenStore, split: Split, context: int) -> int:
    """Returns how many whole windows a split holds. Its first token is never a target."""
    return (store.lengths[split] - 1) // context


def check_length(store: TokenStore, data: DataConfig) -> None:
    """Raises a `UserError` unless both splits hold at least one window."""
    for split in SPLITS:
        if window_count(store, split, data.context) < 1:
            raise UserError(
                f"data.corpus: {data.corpus} is too small. Its {split} split has {store.lengths[split]} "
                f"tokens, and one window of context {data.context} needs {data.context + 1}."
            )


def evaluation_windows(store: TokenStore, data: DataConfig) -> Int[np.ndarray, " windows"]:
    """Returns the windows that the validation loss is taken on.

    They are evenly spaced over the validation split, and depend on neither the seed nor the batch size.
    """
    available = window_count(store, "validation", data.context)
    count = min(available, data.eval_tokens // data.context)
    return np.arange(count, dtype=np.int64) * available // count


def evaluation_bytes(store: TokenStore, data: DataConfig, tokenizer: Tokenizer) -> int:
    """Returns how many bytes of text the targets of the evaluation windows stand for.

    Bits per byte are the summed loss of those targets in nats, divided by this and by ln 2.
    """
    first_targets = evaluation_windows(store, data) * data.context + 1
    targets = store.read("validation", first_targets, data.context)
    return sum(tokenizer.count_bytes(row.tolist()) for row in targets)


def fingerprints(store: TokenStore, data: DataConfig) -> dict[str, str]:
    """Returns a short hash each of the corpus, the tokenizer, the packing and the validation set.

    They enter a run's identity, and the analysis checks by them that it compares like with like.
    """
    packing = f"{PACKING}:{data.context}"
    evaluation = f"{store.digests['validation']}:{packing}:{len(evaluation_windows(store, data))}"
    digests = {
        "corpus": store.digests["train"],
        "tokenizer": store.vocabulary.fingerprint,
        "packing": hashlib.sha256(packing.encode()).hexdigest(),
        "eval_set": hashlib.sha256(evaluation.encode()).hexdigest(),
    }
    return {name: digest[:_FINGERPRINT_DIGITS] for name, digest in digests.items()}
