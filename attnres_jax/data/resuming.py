"""The record of how a token store is made, from which an interrupted or damaged one is completed."""

import contextlib
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import filelock

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import warn
from attnres_jax.data.store import DamagedStoreError, TokenStore, checksums_path, has_manifest, split_path, verify
from attnres_jax.records.files import LOCK, CheckedRecord, DamagedRecordError, Record
from attnres_jax.records.store import SPLITS, Split, StoreManifest, Vocabulary

_BYTES_AT_A_TIME = 2**20


class TextRecipe(Record):
    """The settings with which documents become tokens."""

    tokenizer: str
    """The tokenizer's fingerprint."""

    field: str
    """The field of a record that holds its text."""

    validation_share: float
    """The share of the documents that go to validation, where no file is meant for it."""


class TokenFilesRecipe(Vocabulary):
    """The token files that a store is made of, with the vocabulary that the user gave for them."""

    files: list[str]
    """The paths of the training tokens, and then of the validation tokens."""

    validation_share: float | None = None
    """The share of the tokens that are held out, where no file is meant for validation."""


class FileStamp(NamedTuple):
    """Enough of a source file to notice that it has changed, without reading it."""

    path: str
    size: int
    modified_ns: int

    @classmethod
    def of(cls, file: Path) -> Self:
        """Returns the stamp that `file` has at this moment."""
        status = file.stat()
        return cls(str(file), status.st_size, status.st_mtime_ns)


class Tally(Record):
    """What has been written up to some point."""

    documents: dict[Split, int]
    """How many documents each split has got."""

    skipped: dict[str, int]
    """How many were skipped, by the reason."""

    crc32: dict[Split, int]
    """The checksum of each split's file, so that damage from before a resumption does not end up in the store."""


class Preparation(CheckedRecord):
    """What a store is made from, and how much of that is safely on disk. It stays when the store is whole."""

    FILE: ClassVar[str] = "prepare.json"

    recipe: TextRecipe | TokenFilesRecipe
    """The settings, which must not change while the store is being made."""

    files: list[FileStamp]
    """The files whose content goes into the store, in the order in which they are read. Linked files are not here."""

    splits: list[Split | None] | None = None
    """The split that each file serves, or None if its content is shared out, as the first release did with all."""

    file: int
    """The index of the file that is being read. Those before it are finished."""

    documents: int
    """How many of that file's documents are written."""

    bytes: dict[Split, int]
    """How long each split's file was at that point. Whatever lies beyond is dropped on resuming."""

    tally: Tally | None = None
    """What was written up to that point. A preparation that the first release began has none."""

    file_start: dict[Split, int]
    """How long each split's file was before that file's first document."""

    tally_at_file_start: Tally | None = None
    """What was written before that file's first document."""

    @classmethod
    def at_start(cls, recipe: TextRecipe | TokenFilesRecipe, files: dict[Path, Split | None]) -> Self:
        """Returns the record of a store of which nothing is written yet."""
        nothing = dict.fromkeys(SPLITS, 0)
        tally = Tally(documents=nothing, skipped={}, crc32=nothing)
        return cls(
            recipe=recipe,
            files=[FileStamp.of(file) for file in files],
            splits=list(files.values()),
            file=0,
            documents=0,
            bytes=nothing,
            tally=tally,
            file_start=nothing,
            tally_at_file_start=tally,
        )

    @property
    def sources(self) -> list[tuple[FileStamp, Split | None]]:
        """Each file with the split that it serves."""
        return list(zip(self.files, self.splits or [None] * len(self.files), strict=False))

    def has_recipe_of(self, other: Self) -> bool:
        """Tells whether both records have the same settings."""
        return self.recipe.model_dump() == other.recipe.model_dump()

    def at_next_file(self) -> Self:
        """Returns the record once the file that was being read is finished."""
        start = {"file_start": self.bytes, "tally_at_file_start": self.tally}
        return self.model_copy(update={"file": self.file + 1, "documents": 0, **start})

    def at_start_of_file(self) -> Self:
        """Returns the record as it was before the first document of the file that is being read."""
        return self.model_copy(update={"documents": 0, "bytes": self.file_start, "tally": self.tally_at_file_start})


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[Preparation | None]:
    """Takes `folder` for this process alone, and gives the record that it holds, if any.

    Raises:
        UserError: The folder holds something else, or another process is writing it.
    """
    try:
        is_missing = Preparation.read(folder) is None
        finding = f"{folder / Preparation.FILE} is missing." if is_missing and has_manifest(folder) else None
    except DamagedRecordError as error:
        finding = error.finding
    if finding:
        usable = " Runs do not need it, and can use the store as it is." if has_manifest(folder) else ""
        raise UserError(f"{finding}{usable} To prepare anew, delete {folder} or choose a new folder.")

    Preparation.claim(folder)
    lock = filelock.FileLock(folder / LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"Another `attnres prepare` is writing {folder}. Wait for it to end.") from None
    try:
        yield Preparation.read(folder)
    finally:
        lock.release()


def finished_store(folder: Path, saved: Preparation | None, wanted: Preparation) -> TokenStore | None:
    """Returns the store in `folder` if it is whole and sound. A damaged one loses its manifest, and is to be resumed.

    Raises:
        UserError: The folder holds a store that came from other files or settings.
    """
    if saved is None or not has_manifest(folder):
        return None
    if not saved.has_recipe_of(wanted) or saved.sources != wanted.sources:
        raise _made_otherwise(folder)
    try:
        return verify(folder)
    except DamagedStoreError as error:
        warn(f"{error.finding} The store is made again from its sources as they are now.")
    if saved.tally is None:  # Then resuming could not tell which tokens are still sound.
        start(folder, wanted)
    (folder / StoreManifest.FILE).unlink(missing_ok=True)
    return None


def resume(folder: Path, wanted: Preparation) -> Preparation:
    """Returns the point from which to go on with a store that is not whole.

    The file that was being read may have changed, as when the user has mended a bad record. It is then read anew.

    Raises:
        UserError: The folder holds tokens that came from other files or settings.
    """
    saved = Preparation.read(folder)
    if saved is None or not any(saved.bytes.values()):
        return start(folder, wanted)
    finished = saved.file
    if not saved.has_recipe_of(wanted) or saved.sources[:finished] != wanted.sources[:finished]:
        raise _made_otherwise(folder)

    resumed = saved.model_copy(update={"files": wanted.files, "splits": wanted.splits})
    if saved.sources[: finished + 1] != wanted.sources[: finished + 1]:
        resumed = resumed.at_start_of_file()
    for split in SPLITS:
        path = split_path(folder, split)
        if not _is_intact(path, resumed.bytes[split], resumed.tally.crc32[split] if resumed.tally else None):
            warn(f"{path} has changed since it was written. The store is made again from the start.")
            return start(folder, wanted)
    return resumed


def start(folder: Path, wanted: Preparation) -> Preparation:
    """Clears away what an earlier attempt wrote, and records that nothing is written yet."""
    (folder / StoreManifest.FILE).unlink(missing_ok=True)
    wanted.write(folder)
    # An earlier attempt may have left links to the user's token files, which must not be written through.
    for split in SPLITS:
        split_path(folder, split).unlink(missing_ok=True)
        checksums_path(folder, split).unlink(missing_ok=True)
    return wanted


def abandon(folder: Path) -> None:
    """Removes a store that could not be finished, which leaves `folder` free for other files or settings."""
    for split in SPLITS:
        split_path(folder, split).unlink(missing_ok=True)
    (folder / Preparation.FILE).unlink()


def _is_intact(path: Path, size: int, expected_crc32: int | None) -> bool:
    """Tells whether the file still begins with the `size` bytes that were written to it."""
    if not path.exists() or path.is_symlink() or path.stat().st_size < size:
        return False
    if expected_crc32 is None:
        return True
    crc32 = 0
    with path.open("rb") as file:
        for position in range(0, size, _BYTES_AT_A_TIME):
            crc32 = zlib.crc32(file.read(min(_BYTES_AT_A_TIME, size - position)), crc32)
    return crc32 == expected_crc32


def _made_otherwise(folder: Path) -> UserError:
    return UserError(f"{folder} was made from other files or settings. Choose a new folder.")
