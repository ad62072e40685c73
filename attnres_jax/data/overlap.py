"""Counting the validation documents that also stand in the training split, token for token."""

import hashlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from attnres_jax.data.store import TokenStore
from attnres_jax.records.store import Split

# Memory holds a hash of each validation document, so only this many are looked for.
MAX_VALIDATION_DOCUMENTS = 2**21
_HASHES_AT_A_TIME = 2**14


class Overlap(NamedTuple):
    """How many validation documents were looked for in the training split, and how many were found."""

    checked: int
    found: int
    is_complete: bool
    """Whether all validation documents were looked for, and not just the first."""


def count_overlap(trained: TokenStore, scored: TokenStore, separator: int) -> Overlap:
    """Looks for the validation split of `scored` in the training split of `trained`, reading each once.

    A document is what stands between two separators.
    """
    documents = _document_hashes(scored, "validation", separator)
    hashes = np.fromiter(itertools.islice(documents, MAX_VALIDATION_DOCUMENTS), np.uint64)
    is_complete = next(documents, None) is None
    wanted, copies = np.unique(hashes, return_counts=True)
    if len(wanted) == 0:
        return Overlap(0, 0, is_complete)

    is_found = np.zeros(len(wanted), bool)
    for batch in itertools.batched(_document_hashes(trained, "train", separator), _HASHES_AT_A_TIME):
        seen = np.array(batch, np.uint64)
        places = np.searchsorted(wanted, seen).clip(max=len(wanted) - 1)
        is_found[places[wanted[places] == seen]] = True
    return Overlap(len(hashes), int(copies[is_found].sum()), is_complete)


def _document_hashes(store: TokenStore, split: Split, separator: int) -> Iterator[int]:
    """Yields 64 bits for each document. One may span many pieces of the stream, and is never held whole."""
    digest = hashlib.sha256()
    length = 0
    # The last document may lack its separator, as llm.c puts that in front.
    for tokens in itertools.chain(store.stream(split), [np.array([separator], np.int32)]):
        start = 0
        for end in np.flatnonzero(tokens == separator).tolist():
            if length + end - start > 0:
                digest.update(tokens[start:end].data)
                yield int.from_bytes(digest.digest()[:8])
                digest = hashlib.sha256()
            length = 0
            start = end + 1
        digest.update(tokens[start:].data)
        length += len(tokens) - start
