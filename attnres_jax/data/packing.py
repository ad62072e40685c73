"""How a split's tokens are cut into windows, and the fingerprints of what a run sees.

Documents are joined end to end. With a context of T, window i runs from token i T to token (i + 1) T, both included:
it holds T inputs, and T targets that are shifted by one.
"""

import hashlib
import itertools
import math

import numpy as np
from jaxtyping import Int

from attnres_jax.base.errors import UserError
from attnres_jax.config import DataConfig
from attnres_jax.data.mixture import Corpus, parts_of
from attnres_jax.data.store import TokenStore
from attnres_jax.data.tokenizers import Tokenizer
from attnres_jax.records.store import SPLITS, Split

# This name enters every run's identity. Change it whenever the rules of this file change.
PACKING = "joined-windows-1"
_FINGERPRINT_DIGITS = 16


def window_count(store: TokenStore, split: Split, context: int) -> int:
    """Returns how many whole windows a split holds. Its first token is never a target."""
    return (store.lengths[split] - 1) // context


def epochs(corpus: Corpus, context: int, windows: int) -> float:
    """Returns how often so many training windows pass over a corpus, or over the most repeated one of a mixture."""
    return max(part.share * windows / window_count(part.store, "train", context) for part in parts_of(corpus))


def check_length(corpus: Corpus, data: DataConfig) -> None:
    """Raises a `UserError` unless both splits hold at least one window."""
    for part, split in itertools.product(parts_of(corpus, data.corpus), SPLITS):
        if window_count(part.store, split, data.context) < 1:
            raise UserError(
                f"data.{'mixture' if data.mixture else 'corpus'}: {part.corpus} is too small. Its {split} split has "
                f"{part.store.lengths[split]} tokens, and one window of context {data.context} needs "
                f"{data.context + 1}."
            )


def evaluation_windows(store: TokenStore, data: DataConfig) -> Int[np.ndarray, " windows"]:
    """Returns the windows that the validation loss is taken on.

    They are evenly spaced over the validation split, and depend on neither the seed nor the batch size.
    """
    available = window_count(store, "validation", data.context)
    count = min(available, data.eval_tokens // data.context)
    return np.arange(count, dtype=np.int64) * available // count


def bits_per_byte(loss: float, corpus: Corpus, data: DataConfig, tokenizer: Tokenizer) -> float | None:
    """Spreads a validation loss, in nats per token, over the bytes of text that its targets stand for, if any."""
    bytes_per_token = 0.0
    for part in parts_of(corpus):
        first_targets = evaluation_windows(part.store, data) * data.context + 1
        targets = part.store.read("validation", first_targets, data.context)
        bytes_per_token += part.share * sum(tokenizer.count_bytes(row.tolist()) for row in targets) / targets.size
    return loss / bytes_per_token / math.log(2) if bytes_per_token else None


def fingerprints(store: Corpus, data: DataConfig) -> dict[str, str]:
    """Returns a short hash each of the corpus, the tokenizer, the packing and the validation set.

    They enter a run's identity, and the analysis checks by them that it compares like with like.
    """
    packing = f"{PACKING}:{data.context}"
    counts = ",".join(str(len(evaluation_windows(part.store, data))) for part in parts_of(store))
    evaluation = f"{store.digests['validation']}:{packing}:{counts}"
    digests = {
        "corpus": store.digests["train"],
        "tokenizer": store.vocabulary.fingerprint,
        "packing": hashlib.sha256(packing.encode()).hexdigest(),
        "eval_set": hashlib.sha256(evaluation.encode()).hexdigest(),
    }
    return {name: digest[:_FINGERPRINT_DIGITS] for name, digest in digests.items()}
