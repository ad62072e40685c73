"""The record of how a token store is being made, from which an interrupted preparation goes on."""

from pathlib import Path
from typing import ClassVar, NamedTuple, Self

from attnres_jax.base.errors import UserError
from attnres_jax.data.store import has_manifest, split_path
from attnres_jax.records.files import Record, StoredRecord
from attnres_jax.records.store import SPLITS, Split, Vocabulary


class TextRecipe(Record):
    """The settings with which documents become tokens."""

    tokenizer: str
    """The tokenizer's fingerprint."""

    field: str
    """The field of a record that holds its text."""

    validation_share: float
    """The share of the documents that go to validation."""


class TokenFilesRecipe(Vocabulary):
    """The token files that a store links to, with the vocabulary that the user gave for them."""

    files: list[str]
    """The paths of the training tokens and of the validation tokens."""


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


class Preparation(StoredRecord):
    """What a store is made from, and how much of that is safely on disk. It stays when the store is whole."""

    FILE: ClassVar[str] = "prepare.json"

    recipe: TextRecipe | TokenFilesRecipe
    """The settings, which must not change while the store is being made."""

    files: list[FileStamp]
    """The files of documents, in the order in which they are read."""

    file: int
    """The index of the file that is being read. Those before it are finished."""

    documents: int
    """How many of that file's documents are written."""

    bytes: dict[Split, int]
    """How long each split's file was at that point. Whatever lies beyond is dropped on resuming."""

    file_start: dict[Split, int]
    """How long each split's file was before that file's first document."""

    def advanced(self, file: int, documents: int, written: dict[Split, int]) -> Self:
        """Returns the record once that many documents of a file are written, and the splits have these sizes."""
        file_start = self.file_start if file == self.file else self.bytes
        changes = {"file": file, "documents": documents, "bytes": written, "file_start": file_start}
        return self.model_copy(update=changes)


def start_or_resume(folder: Path, recipe: TextRecipe | TokenFilesRecipe, stamps: list[FileStamp]) -> Preparation:
    """Claims `folder` for a store, and returns the point from which to go on.

    The file that was being read may have changed, as when the user has mended a bad record. It is then read anew.

    Raises:
        UserError: The folder holds something else, or tokens that came from other files or settings.
    """
    Preparation.claim(folder)
    saved = Preparation.read(folder)
    is_whole = has_manifest(folder)
    if saved is None or not (is_whole or any(saved.bytes.values())):
        return _start(folder, recipe, stamps)

    finished = max(len(stamps), len(saved.files)) if is_whole else saved.file
    if saved.recipe != recipe or saved.files[:finished] != stamps[:finished]:
        raise UserError(f"{folder} was made from other files or settings. Choose a new folder.")

    resumed = saved.model_copy(update={"files": stamps})
    begun = finished + 1
    if saved.files[:begun] == stamps[:begun]:
        return resumed
    return resumed.model_copy(update={"documents": 0, "bytes": saved.file_start})


def _start(folder: Path, recipe: TextRecipe | TokenFilesRecipe, stamps: list[FileStamp]) -> Preparation:
    # An earlier attempt may have left links to the user's token files, which must not be written through.
    for split in SPLITS:
        split_path(folder, split).unlink(missing_ok=True)
    nothing = dict.fromkeys(SPLITS, 0)
    preparation = Preparation(recipe=recipe, files=stamps, file=0, documents=0, bytes=nothing, file_start=nothing)
    preparation.write(folder)
    return preparation
