"""Writing a token store, either by tokenizing documents or by linking to token files that exist already."""

import contextlib
import hashlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from attnres_jax.base.errors import UserError
from attnres_jax.data.resuming import FileStamp, Preparation, TextRecipe, TokenFilesRecipe, start_or_resume
from attnres_jax.data.sources import read_documents
from attnres_jax.data.store import TokenStore, has_manifest, split_path, write_manifest
from attnres_jax.data.tokenizers import Tokenizer
from attnres_jax.records.store import SPLITS, Split, Vocabulary

# The tokenizer gets documents in batches, which end at whichever of these limits comes first.
BATCH_BYTES = 2**22
BATCH_DOCUMENTS = 10_000
# An interruption loses the work on about this much text at most.
SAVE_EVERY_BYTES = 2**26


class _Batch(NamedTuple):
    """Consecutive documents of one file."""

    file: int
    documents: list[bytes]
    documents_done: int  # Of the file, with this batch.


def split_of(document: bytes, validation_share: float) -> Split:
    """Returns the split that a document goes to. Its content decides, so that copies never end up on both sides."""
    draw = int.from_bytes(hashlib.sha256(document).digest()[:8])
    return "validation" if draw < validation_share * 2**64 else "train"


def tokenize_files(
    files: Sequence[Path],
    folder: Path,
    tokenizer: Tokenizer,
    field: str,
    validation_share: float,
    report: Callable[[int, int], None],
) -> TokenStore:
    """Makes a store from documents, or goes on from where an earlier call stopped.

    Args:
        files: The files of documents, in order.
        folder: A local folder that is new, empty, or left by an earlier call.
        tokenizer: It turns each document into tokens.
        field: The field of a record that holds its text.
        validation_share: The share of the documents that go to validation.
        report: It is called after each batch, with the number of files finished and of tokens written.
    """
    vocabulary = tokenizer.vocabulary
    recipe = TextRecipe(tokenizer=vocabulary.fingerprint, field=field, validation_share=validation_share)
    progress = start_or_resume(folder, recipe, [FileStamp.of(file) for file in files])
    if has_manifest(folder):
        return TokenStore.open(folder)

    with _open_splits(folder, progress.bytes) as outputs:
        progress.write(folder)
        unsaved_bytes = 0
        for batch in _batches(files, field, progress.file, progress.documents):
            for document, tokens in zip(batch.documents, tokenizer.encode(batch.documents), strict=True):
                outputs[split_of(document, validation_share)].write(tokens.tobytes())
                unsaved_bytes += len(document)
            written = {split: output.tell() for split, output in outputs.items()}
            progress = progress.advanced(batch.file, batch.documents_done, written)
            if unsaved_bytes >= SAVE_EVERY_BYTES:
                _save(progress, outputs, folder)
                unsaved_bytes = 0
            report(batch.file, sum(written.values()) // vocabulary.numpy_dtype.itemsize)

    _refuse_empty_splits(folder, progress.bytes)
    write_manifest(folder, vocabulary)
    return TokenStore.open(folder)


def link_token_files(train: Path, validation: Path, folder: Path, vocabulary: Vocabulary) -> TokenStore:
    """Makes a store from two flat files of tokens. They are checked, and neither copied nor changed."""
    files: dict[Split, Path] = {"train": train.resolve(), "validation": validation.resolve()}
    if files["train"] == files["validation"]:
        raise UserError("The training and validation tokens must be different files.")
    for file in files.values():
        _check_token_file(file, vocabulary)

    recipe = TokenFilesRecipe(**dict(vocabulary), files=[str(file) for file in files.values()])
    start_or_resume(folder, recipe, stamps=[])
    for split, file in files.items():
        link = split_path(folder, split)
        if not link.is_symlink():
            link.symlink_to(file)
    write_manifest(folder, vocabulary)
    return TokenStore.open(folder)


@contextlib.contextmanager
def _open_splits(folder: Path, saved_bytes: dict[Split, int]) -> Iterator[dict[Split, BinaryIO]]:
    """Opens each split's file for appending, and drops what was written after the last save."""
    with contextlib.ExitStack() as stack:
        outputs: dict[Split, BinaryIO] = {}
        for split in SPLITS:
            output = stack.enter_context(split_path(folder, split).open("ab"))
            if output.tell() < saved_bytes[split]:
                raise UserError(f"{output.name} was cut short. Delete {folder} and start again.")
            output.truncate(saved_bytes[split])
            output.seek(0, os.SEEK_END)
            outputs[split] = output
        yield outputs


def _batches(files: Sequence[Path], field: str, first_file: int, skipped: int) -> Iterator[_Batch]:
    """Yields the documents from `first_file` on, less the first `skipped` of that file. Each file ends a batch."""
    for index in range(first_file, len(files)):
        done = skipped if index == first_file else 0
        documents = []
        size = 0
        for document in itertools.islice(read_documents(files[index], field), done, None):
            documents.append(document)
            size += len(document)
            done += 1
            if size >= BATCH_BYTES or len(documents) >= BATCH_DOCUMENTS:
                yield _Batch(index, documents, done)
                documents = []
                size = 0
        yield _Batch(index, documents, done)


def _save(progress: Preparation, outputs: dict[Split, BinaryIO], folder: Path) -> None:
    """The tokens reach the disk first, so that the record never counts more than is there."""
    for output in outputs.values():
        output.flush()
        os.fsync(output.fileno())
    progress.write(folder)


def _refuse_empty_splits(folder: Path, written: dict[Split, int]) -> None:
    """Raises a `UserError` if a split got no tokens, and then leaves `folder` free for other files or settings."""
    empty = [split for split in SPLITS if written[split] == 0]
    if not empty:
        return
    for split in SPLITS:
        split_path(folder, split).unlink()
    (folder / Preparation.FILE).unlink()
    if len(empty) == len(SPLITS):
        raise UserError("The corpus is empty.")
    raise UserError(f"No document fell into {empty[0]}. Give more documents, or change --validation-share.")


def _check_token_file(file: Path, vocabulary: Vocabulary) -> None:
    size = file.stat().st_size
    if size == 0 or size % vocabulary.numpy_dtype.itemsize != 0:
        raise UserError(f"{file} is empty, truncated, or not {vocabulary.dtype}.")
    largest = int(np.memmap(file, vocabulary.numpy_dtype, "r").max())
    if largest >= vocabulary.size:
        raise UserError(f"{file} holds the token {largest}, beyond a vocabulary of {vocabulary.size}.")
