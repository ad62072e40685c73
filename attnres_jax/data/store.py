"""The token store: one flat, memory-mapped file of tokens per split, and a manifest."""

import dataclasses
import functools
import hashlib
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Int, UInt

from attnres_jax import records
from attnres_jax.base.errors import UserError
from attnres_jax.records.store import SPLITS, Split, StoreManifest, Vocabulary

MANIFEST = StoreManifest.FILE


@dataclasses.dataclass(frozen=True)
class TokenStore:
    folder: Path
    vocabulary: Vocabulary
    lengths: dict[Split, int]
    digests: dict[Split, str]

    @classmethod
    def open(cls, folder: Path) -> Self:
        manifest = StoreManifest.read(folder)
        if manifest is None:
            raise UserError(f"{folder} is not a token store: it has no {MANIFEST}.")
        store = cls(folder, manifest.vocabulary, manifest.tokens, manifest.sha256)
        for split in SPLITS:
            path = split_path(folder, split)
            expected = store.lengths[split] * store.vocabulary.numpy_dtype.itemsize
            found = path.stat().st_size if path.exists() else 0
            if found != expected:
                raise UserError(
                    f"{path} is truncated or damaged: it has {found:,} bytes, not {expected:,}. "
                    f"Copy it again, or delete {folder} and make it anew."
                )
        return store

    def tokens(self, split: Split) -> UInt[np.ndarray, " tokens"]:
        """Of a local store."""
        return self._mapped[split]

    def read(self, split: Split, starts: Int[np.ndarray, " rows"], length: int) -> Int[np.ndarray, "rows length"]:
        """From an object store, only the ranges that are asked for are fetched, side by side."""
        if not records.is_remote(self.folder):
            return np.lib.stride_tricks.sliding_window_view(self.tokens(split), length)[starts].astype(np.int32)
        path: Any = split_path(self.folder, split)
        dtype = self.vocabulary.numpy_dtype
        ranges = [(bound * dtype.itemsize).tolist() for bound in (starts, starts + length)]
        pieces = path.fs.cat_ranges([path.path] * len(starts), *ranges, on_error="raise")
        return np.stack([np.frombuffer(piece, dtype) for piece in pieces]).astype(np.int32)

    @functools.cached_property
    def _mapped(self) -> dict[Split, UInt[np.ndarray, " tokens"]]:
        dtype = self.vocabulary.numpy_dtype
        return {split: np.asarray(np.memmap(split_path(self.folder, split), dtype, "r")) for split in SPLITS}


def split_path(folder: Path, split: Split) -> Path:
    return folder / f"{split}.bin"


def write_manifest(folder: Path, vocabulary: Vocabulary) -> None:
    """Makes the token files in `folder` a store. It comes last, so half a store never opens."""
    lengths, digests = {}, {}
    for split in SPLITS:
        with split_path(folder, split).open("rb") as file:
            digests[split] = hashlib.file_digest(file, "sha256").hexdigest()
            lengths[split] = file.tell() // vocabulary.numpy_dtype.itemsize
    StoreManifest(vocabulary=vocabulary, tokens=lengths, sha256=digests).write(folder)
