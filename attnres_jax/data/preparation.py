"""The record of how a token store is made, from which an interrupted or damaged one is completed.

The record is also the proof of what we wrote. A token file that it does not vouch for is renamed, and never deleted.
"""

import contextlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import warn
from attnres_jax.base.paths import check_fences, set_aside
from attnres_jax.data.store import DamagedStoreError, TokenStore, checksums_path, has_manifest, split_path, verify
from attnres_jax.records import leases
from attnres_jax.records.files import CheckedRecord, DamagedRecordError, Record
from attnres_jax.records.store import SPLITS, Split, StoreManifest, Vocabulary

_BYTES_AT_A_TIME = 2**20


class TextSettings(Record):
    """The settings with which documents become tokens."""

    tokenizer: str
    """The tokenizer's fingerprint."""

    field: str
    """The field of a record that holds its text."""

    validation_share: float
    """The share of the documents that go to validation, where no file is meant for it."""


class TokenFileSettings(Vocabulary):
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
        status = file.stat()
        return cls(str(file), status.st_size, status.st_mtime_ns)


class Totals(Record):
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

    recipe: TextSettings | TokenFileSettings
    """The settings, which must not change while the store is being made."""

    files: list[FileStamp]
    """The files whose content goes into the store, in the order in which they are read. Linked files are not here."""

    splits: list[Split | None] | None = None
    """The split that each file serves, or None if a share of it is held out. Without this field, that holds for all."""

    holdout: str | None = None
    """The fingerprint of what is held out, where no file is meant for validation. Without this field, whole documents
    were drawn by their hashes, and of token files the end was held out."""

    file: int
    """The index of the file that is being read. Those before it are finished."""

    documents: int
    """How many of that file's documents are written."""

    bytes: dict[Split, int]
    """How long each split's file was at that point. Whatever lies beyond is dropped on resuming."""

    tally: Totals | None = None
    """What was written up to that point. Early records have none."""

    file_start: dict[Split, int]
    """How long each split's file was before that file's first document."""

    tally_at_file_start: Totals | None = None
    """What was written before that file's first document."""

    @classmethod
    def at_start(cls, recipe: TextSettings | TokenFileSettings, files: dict[Path, Split | None]) -> Self:
        """Returns the record of a store of which nothing is written yet."""
        nothing = dict.fromkeys(SPLITS, 0)
        tally = Totals(documents=nothing, skipped={}, crc32=nothing)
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

    def files_for(self, split: Split) -> list[Path]:
        """Returns the files that were read into a split, wholly or in part."""
        is_shared_out = "validation" not in (self.splits or [])
        return [Path(stamp.path) for stamp, served in self.sources if served == split or is_shared_out]

    def has_recipe_of(self, other: Self) -> bool:
        return self.recipe.model_dump() == other.recipe.model_dump()

    def predates_holdout(self, wanted: Self) -> bool:
        """Tells whether it is of the same store, begun without `holdout`. That store must keep its fingerprints."""
        is_same_store = self.has_recipe_of(wanted) and (any(self.bytes.values()) or self.sources == wanted.sources)
        return is_same_store and self.holdout is None and "validation" not in (self.splits or [])

    def at_next_file(self) -> Self:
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
    with leases.hold(folder) as is_ours:
        if not is_ours:
            raise UserError(
                f"Another `attnres prepare` is writing {folder}. Wait for it to end. One that was killed on another "
                f"host can count for up to {leases.LEASE_SECONDS:.0f} s more."
            )
        yield Preparation.read(folder)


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
    if saved.tally is None:  # Then nothing tells which tokens are still sound.
        wanted.write(folder)
    check_fences()
    (folder / StoreManifest.FILE).unlink(missing_ok=True)
    return None


def resume(folder: Path, wanted: Preparation) -> Preparation:
    """Returns the point from which to go on with a store that is not whole.

    The file that was being read may have changed, as when the user has mended a bad record. It is then read anew.

    Raises:
        UserError: The folder holds tokens that came from other files or settings.
    """
    saved = Preparation.read(folder) or wanted
    has_progress = any(saved.bytes.values())
    finished = saved.file
    if has_progress and not (saved.has_recipe_of(wanted) and saved.sources[:finished] == wanted.sources[:finished]):
        raise _made_otherwise(folder)

    doubtful = [split for split in SPLITS if not _is_as_recorded(folder, split, saved)]
    for split in doubtful:
        path = split_path(folder, split)
        if os.path.lexists(path):
            warn(f"{path} is not what {Preparation.FILE} records. It is kept as {set_aside(path).name}.")
    if doubtful or not has_progress or saved.holdout != wanted.holdout:
        wanted.write(folder)
        _remove_splits(folder)
        return wanted

    resumed = saved.model_copy(update={"files": wanted.files, "splits": wanted.splits})
    is_file_unchanged = saved.sources[: finished + 1] == wanted.sources[: finished + 1]
    return resumed if is_file_unchanged else resumed.at_start_of_file()


def abandon(folder: Path) -> None:
    """Removes what this process has written, which leaves `folder` free for other files or settings."""
    _remove_splits(folder)
    (folder / Preparation.FILE).unlink()


def _remove_splits(folder: Path) -> None:
    check_fences()
    for split in SPLITS:
        split_path(folder, split).unlink(missing_ok=True)
        checksums_path(folder, split).unlink(missing_ok=True)


def _is_as_recorded(folder: Path, split: Split, saved: Preparation) -> bool:
    """Tells whether a split's file is our link, or still begins with what was written to it."""
    path = split_path(folder, split)
    size = saved.bytes[split]
    if path.is_symlink():
        return isinstance(saved.recipe, TokenFileSettings) and str(path.readlink()) in saved.recipe.files
    found = path.stat().st_size if path.exists() else 0
    if size == 0 or found < size:
        return found == size
    if saved.tally is None:
        return True
    crc32 = 0
    with path.open("rb") as file:
        for position in range(0, size, _BYTES_AT_A_TIME):
            crc32 = zlib.crc32(file.read(min(_BYTES_AT_A_TIME, size - position)), crc32)
    return crc32 == saved.tally.crc32[split]


def _made_otherwise(folder: Path) -> UserError:
    return UserError(f"{folder} was made from other files or settings. Choose a new folder.")
