"""The setting `data.mixture`: several corpora that a run draws from by weight, and that read as one.

The training windows of all corpora are numbered in a row, one corpus after another. Validation takes each on its own.
"""

import dataclasses
import hashlib
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from attnres_jax.data.store import TokenStore
from attnres_jax.records.store import SPLITS, Split, Vocabulary


class Part(NamedTuple):
    """One corpus of a run."""

    name: str
    """What its validation loss is recorded under."""

    corpus: str
    store: TokenStore

    share: float
    """Its weight over that of all."""


@dataclasses.dataclass(frozen=True)
class Mixture:
    """Corpora of one tokenizer. They stand in the order of their hashes, so neither paths nor the listing count."""

    parts: tuple[Part, ...]
    context: int

    @property
    def vocabulary(self) -> Vocabulary:
        return self.parts[0].store.vocabulary

    @property
    def lengths(self) -> dict[Split, int]:
        """The number of tokens in each split."""
        return {split: sum(part.store.lengths[split] for part in self.parts) for split in SPLITS}

    @property
    def digests(self) -> dict[Split, str]:
        """A hash of each split, with the shares."""
        texts = {
            split: " ".join(f"{one.store.digests[split]}:{one.share:.9g}" for one in self.parts) for split in SPLITS
        }
        return {split: hashlib.sha256(text.encode()).hexdigest() for split, text in texts.items()}

    @property
    def first_windows(self) -> Int[np.ndarray, " parts+1"]:
        """The number of each corpus's first training window, and then that of all windows."""
        return np.cumsum([0, *((part.store.lengths["train"] - 1) // self.context for part in self.parts)])

    def read(self, split: Split, starts: Int[np.ndarray, " rows"], length: int) -> Int[np.ndarray, "rows length"]:
        """Is `TokenStore.read`, for whole training windows."""
        assert split == "train" and length == self.context + 1
        first_tokens = self.first_windows * self.context
        owners = np.searchsorted(first_tokens, starts, side="right") - 1
        tokens = np.empty((len(starts), length), np.int32)
        for owner in np.unique(owners):
            own_starts = starts[owners == owner] - first_tokens[owner]
            tokens[owners == owner] = self.parts[owner].store.read(split, own_starts, length)
        return tokens


# What a run trains on.
type Corpus = TokenStore | Mixture


def parts_of(corpus: Corpus, location: str = "") -> tuple[Part, ...]:
    """Returns a mixture's corpora, or else the one at `location` with all the weight."""
    return corpus.parts if isinstance(corpus, Mixture) else (Part("", location, corpus, 1.0),)
