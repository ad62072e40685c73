"""The order in which a seed visits the training windows: one endless sequence, of which each epoch is a shuffle.

The shuffle is Grain's `index_shuffle`, with two faults mended. Neither shows before the last window of the first
epoch, so only the runs that get that far have the mended order in their identity.
"""

import hashlib

from attnres_jax.data import packing
from attnres_jax.data.store import TokenStore

# This name enters the identity of the runs that the mends affect.
ORDER = "independent-epochs-1"
# Grain's cipher works on an even number of bits, and on at least this many.
_LEAST_CIPHER_BITS = 16
_CIPHER_ROUNDS = 4
# A run's seed is always below this.
_FIRST_DERIVED_SEED = 2**31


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


def identity_entries(store: TokenStore, context: int, windows: int) -> dict[str, str]:
    """Returns what the order adds to a run's identity, which is nothing if its batches are those of Grain's shuffle.

    Args:
        store: The corpus.
        context: The number of inputs in a window.
        windows: How far along the sequence the run ends: the windows that it skips, plus its steps times its batch.
    """
    count = packing.window_count(store, "train", context)
    unchanged = count - 1 if _overflows_cipher(count - 1) else count
    return {"data.order": ORDER} if windows > unchanged else {}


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
