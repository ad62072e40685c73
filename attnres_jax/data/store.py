"""The token store: a folder with one flat file of tokens for each split, their checksums, and a manifest."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

import numpy as np
from jaxtyping import Int, UInt

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import note, warn
from attnres_jax.base.paths import cache_folder, is_remote
from attnres_jax.data import checksums
from attnres_jax.data.checksums import ChangedFileError, CheckedFile, Scan, Sums
from attnres_jax.data.tokenizers import BYTES, UNKNOWN, ByteTokenizer, unknown_vocabulary
from attnres_jax.records.files import DamagedRecordError
from attnres_jax.records.store import SPLITS, Split, StoreManifest, Vocabulary

# Reading more than this to take checksums is worth a note on a local disk, and is not done from an object store.
LARGE_FILE_BYTES = 2**30
_TOKENS_AT_A_TIME = 2**19
_PREPARE_AGAIN = "repeat the `attnres prepare` that made the store"


class DamagedStoreError(UserError):
    """A store's file is missing or has changed. The message names it."""

    def __init__(self, finding: str, remedy: str = "") -> None:
        self.finding = finding
        super().__init__(f"{finding} {remedy}".strip())


@dataclasses.dataclass(frozen=True)
class TokenStore:
    """A tokenized corpus, on a local disk or in an object store. Tokens are read only when they are asked for."""

    folder: Path
    vocabulary: Vocabulary
    lengths: dict[Split, int]
    """The number of tokens in each split."""

    digests: dict[Split, str]
    """The hash that each split's file had when the store was made."""

    files: dict[Split, CheckedFile] = dataclasses.field(compare=False, repr=False)
    rebuild: Callable[[], None] | None = dataclasses.field(default=None, compare=False, repr=False)
    """It writes the store anew when a read finds damage. Only the stores in the cache have one."""

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Reads the manifest in `folder`, and checks the files' lengths and a sample of their content.

        Raises:
            DamagedStoreError: One of the store's files is missing or has changed.
        """
        manifest = _read_manifest(folder)
        files = {split: _open_split(folder, manifest, split) for split in SPLITS}
        return cls(folder, manifest.vocabulary, manifest.tokens, manifest.sha256, files)

    def read(self, split: Split, starts: Int[np.ndarray, " rows"], length: int) -> Int[np.ndarray, "rows length"]:
        """Returns `length` consecutive tokens from each of the positions `starts`, as int32.

        Raises:
            DamagedStoreError: They are not the tokens that the store was made with.
        """
        try:
            return self._read(split, starts, length)
        except DamagedStoreError:
            if self.rebuild is None:
                raise
            self.rebuild()
            return self._read(split, starts, length)

    def stream(self, split: Split) -> Iterator[Int[np.ndarray, " tokens"]]:
        """Yields a whole split, piece by piece."""
        for start in range(0, self.lengths[split], _TOKENS_AT_A_TIME):
            length = min(_TOKENS_AT_A_TIME, self.lengths[split] - start)
            yield self.read(split, np.array([start]), length)[0]

    def tokens(self, split: Split) -> UInt[np.ndarray, " tokens"]:
        """Returns a whole split as a memory map, unchecked. The store must be on a local disk."""
        return np.asarray(np.memmap(split_path(self.folder, split), self.vocabulary.numpy_dtype, "r"))

    def _read(self, split: Split, starts: Int[np.ndarray, " rows"], length: int) -> Int[np.ndarray, "rows length"]:
        file = self.files[split]
        dtype = self.vocabulary.numpy_dtype
        ranges = [range(start * dtype.itemsize, (start + length) * dtype.itemsize) for start in starts.tolist()]
        try:
            tokens = np.frombuffer(b"".join(file.read(ranges)), dtype)
        except ChangedFileError:
            raise _changed(file.path) from None
        largest = tokens.max(initial=0)
        if largest >= self.vocabulary.size:
            raise DamagedStoreError(
                f"{file.path} holds the token {largest}, beyond the vocabulary of {self.vocabulary.size} "
                f"that {self.folder / StoreManifest.FILE} states. One of the two is damaged."
            )
        return tokens.reshape(len(ranges), length).astype(np.int32)


def split_path(folder: Path, split: Split) -> Path:
    """Returns where the store in `folder` keeps the tokens of a split."""
    return folder / f"{split}.bin"


def checksums_path(folder: Path, split: Split) -> Path:
    """Returns where the store in `folder` keeps the checksums of a split's blocks."""
    return folder / f"{split}.crc"


def has_manifest(folder: Path) -> bool:
    """Tells whether `folder` holds a store that was completed."""
    return (folder / StoreManifest.FILE).exists()


def write_manifest(folder: Path, vocabulary: Vocabulary) -> None:
    """Makes the token files in `folder` a store. Call it last, so that half a store never opens."""
    scans = {split: checksums.scan(split_path(folder, split)) for split in SPLITS}
    _write_records(folder, vocabulary, scans)


def verify(folder: Path) -> TokenStore:
    """Checks all of a local store against its hashes, and gives it the checksums that it lacks."""
    manifest = _read_manifest(folder)
    scans = {}
    for split in SPLITS:
        _check_size(split_path(folder, split), manifest, split)
        scans[split] = _scan_unchanged(folder, manifest, split)
    if any(checksums.load(checksums_path(folder, split), manifest.sha256[split]) is None for split in SPLITS):
        _write_records(folder, manifest.vocabulary, scans)
    return TokenStore.open(folder)


def _write_records(folder: Path, vocabulary: Vocabulary, scans: dict[Split, Scan]) -> None:
    for split, scan in scans.items():
        checksums.save(scan, checksums_path(folder, split))
    lengths = {split: scan.size // vocabulary.numpy_dtype.itemsize for split, scan in scans.items()}
    digests = {split: scan.sha256 for split, scan in scans.items()}
    StoreManifest(vocabulary=vocabulary, tokens=lengths, sha256=digests).write(folder)


def _read_manifest(folder: Path) -> StoreManifest:
    remedy = f"Copy it again, or {_PREPARE_AGAIN}."
    try:
        manifest = StoreManifest.read(folder)
    except DamagedRecordError as error:
        raise DamagedStoreError(error.finding, remedy) from None
    path = folder / StoreManifest.FILE
    if manifest is None:
        raise DamagedStoreError(
            f"{folder} is not a token store: {path} is missing.",
            f"{remedy} Token files of other programs become a store by `attnres prepare FOLDER --out STORE`.",
        )
    if not _is_consistent(manifest.vocabulary):
        raise DamagedStoreError(f"{path} is damaged (its vocabulary does not match its fingerprint).", remedy)
    return manifest


def _is_consistent(vocabulary: Vocabulary) -> bool:
    """Early manifests have no checksum, and a wrong size would change the model under one identity."""
    if vocabulary.name == BYTES:
        return vocabulary == ByteTokenizer.vocabulary.model_copy(update={"dtype": vocabulary.dtype})
    if vocabulary.name == UNKNOWN:
        return vocabulary == unknown_vocabulary(vocabulary.size).model_copy(update={"dtype": vocabulary.dtype})
    return vocabulary.separator is None or vocabulary.separator < vocabulary.size


def _open_split(folder: Path, manifest: StoreManifest, split: Split) -> CheckedFile:
    path = split_path(folder, split)
    size = _check_size(path, manifest, split)
    sums = checksums.load(checksums_path(folder, split), manifest.sha256[split])
    if sums is None:
        sums = _sums_from_cache(folder, manifest, split, size)
    file = CheckedFile(path, size, sums)
    try:
        if sums is not None:
            file.spot_check()
    except ChangedFileError:
        raise _changed(path) from None
    return file


def _check_size(path: Path, manifest: StoreManifest, split: Split) -> int:
    expected = manifest.tokens[split] * manifest.vocabulary.numpy_dtype.itemsize
    if not path.exists():
        raise _changed(path, "is missing")
    found = path.stat().st_size
    if found != expected:
        raise _changed(path, f"is truncated or damaged: it has {found:,} bytes, and by its store.json {expected:,}")
    return found


def _sums_from_cache(folder: Path, manifest: StoreManifest, split: Split, size: int) -> Sums | None:
    """A store without sound checksums is hashed once. They go to the cache, as opening a store never writes to it."""
    digest = manifest.sha256[split]
    cached = cache_folder("checksums") / f"{digest}.crc"
    sums = checksums.load(cached, digest)
    if sums is not None:
        return sums
    if size > LARGE_FILE_BYTES:
        path = split_path(folder, split)
        remedy = "`attnres prepare STORE --out STORE` adds them to a local store"
        if is_remote(folder):
            warn(f"{path} has no checksums, so damage to it may go unnoticed. {remedy}; then copy that again.")
            return None
        note(f"Checking all {size / 1e9:.1f} GB of {path} once, since it has no checksums. {remedy} for good.")
    scan = _scan_unchanged(folder, manifest, split)
    with contextlib.suppress(OSError):  # A full cache only costs another scan.
        checksums.save(scan, cached)
    return scan.sums


def _scan_unchanged(folder: Path, manifest: StoreManifest, split: Split) -> Scan:
    path = split_path(folder, split)
    scan = checksums.scan(path)
    if scan.sha256 != manifest.sha256[split]:
        raise _changed(path, f"has changed: it does not have the hash that {folder / StoreManifest.FILE} states")
    return scan


def _changed(path: Path, finding: str = "has changed since the store was made") -> DamagedStoreError:
    if not is_remote(path) and path.is_symlink():
        return DamagedStoreError(
            f"{path.readlink()}, to which {path} links, {finding}.",
            f"Restore it, or {_PREPARE_AGAIN}, which takes the file as it is now, with a new fingerprint.",
        )
    return DamagedStoreError(f"{path} {finding}.", f"Copy it again, or {_PREPARE_AGAIN}.")
