"""The token store: a folder with one flat file of tokens for each split, and a manifest that describes them."""

import dataclasses
import functools
import hashlib
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Int, UInt

from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import is_remote
from attnres_jax.records.store import SPLITS, Split, StoreManifest, Vocabulary


@dataclasses.dataclass(frozen=True)
class TokenStore:
    """A tokenized corpus, on a local disk or in an object store. Tokens are read only when they are asked for."""

    folder: Path
    vocabulary: Vocabulary
    lengths: dict[Split, int]
    """The number of tokens in each split."""

    digests: dict[Split, str]
    """The hash that each split's file had when the store was made."""

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Reads the manifest in `folder`, and checks the lengths of the files. Their hashes would take too long."""
        manifest = StoreManifest.read(folder)
        if manifest is None:
            raise UserError(f"{folder} is not a token store: it has no {StoreManifest.FILE}.")
        for split in SPLITS:
            path = split_path(folder, split)
            expected = manifest.tokens[split] * manifest.vocabulary.numpy_dtype.itemsize
            found = path.stat().st_size if path.exists() else 0
            if found != expected:
                raise UserError(
                    f"{path} is truncated or damaged: it has {found:,} bytes, not {expected:,}. "
                    f"Copy it again, or delete {folder} and make it anew."
                )
        return cls(folder, manifest.vocabulary, manifest.tokens, manifest.sha256)

    def tokens(self, split: Split) -> UInt[np.ndarray, " tokens"]:
        """Returns a whole split as a memory map. The store must be on a local disk."""
        return self._mapped[split]

    def read(self, split: Split, starts: Int[np.ndarray, " rows"], length: int) -> Int[np.ndarray, "rows length"]:
        """Returns `length` consecutive tokens from each of the positions `starts`, as int32."""
        if is_remote(self.folder):
            rows = self._fetch(split, starts, length)
        else:
            rows = np.lib.stride_tricks.sliding_window_view(self.tokens(split), length)[starts]
        return rows.astype(np.int32)

    def _fetch(self, split: Split, starts: Int[np.ndarray, " rows"], length: int) -> UInt[np.ndarray, "rows length"]:
        """Asks the object store for just these ranges, side by side."""
        path: Any = split_path(self.folder, split)  # A remote path also has `fs` and `path`.
        dtype = self.vocabulary.numpy_dtype
        first_bytes = starts * dtype.itemsize
        end_bytes = first_bytes + length * dtype.itemsize
        paths = [path.path] * len(starts)
        pieces = path.fs.cat_ranges(paths, first_bytes.tolist(), end_bytes.tolist(), on_error="raise")
        return np.stack([np.frombuffer(piece, dtype) for piece in pieces])

    @functools.cached_property
    def _mapped(self) -> dict[Split, np.ndarray]:
        dtype = self.vocabulary.numpy_dtype
        filled = [split for split in SPLITS if self.lengths[split]]
        return {split: np.asarray(np.memmap(split_path(self.folder, split), dtype, "r")) for split in filled}


def split_path(folder: Path, split: Split) -> Path:
    """Returns where the store in `folder` keeps the tokens of a split."""
    return folder / f"{split}.bin"


def has_manifest(folder: Path) -> bool:
    """Tells whether `folder` holds a store that was completed."""
    return (folder / StoreManifest.FILE).exists()


def write_manifest(folder: Path, vocabulary: Vocabulary) -> None:
    """Makes the token files in `folder` a store. Call it last, so that half a store never opens."""
    lengths = {}
    digests = {}
    for split in SPLITS:
        with split_path(folder, split).open("rb") as file:
            digests[split] = hashlib.file_digest(file, "sha256").hexdigest()
            lengths[split] = file.tell() // vocabulary.numpy_dtype.itemsize
    StoreManifest(vocabulary=vocabulary, tokens=lengths, sha256=digests).write(folder)
