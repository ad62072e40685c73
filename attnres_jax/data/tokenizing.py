"""Writing a token store by tokenizing documents."""

import collections
import contextlib
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import check_fences
from attnres_jax.data import preparation
from attnres_jax.data.holdout import TOO_LITTLE, Holdout
from attnres_jax.data.preparation import Preparation, TextSettings, Totals
from attnres_jax.data.sources.corpus_files import CorpusFiles
from attnres_jax.data.sources.documents import Skipped, read_documents
from attnres_jax.data.store import TokenStore, split_path, write_manifest
from attnres_jax.data.tokenizers import Tokenizer
from attnres_jax.records.store import SPLITS, Split

# The tokenizer gets documents in batches, which end at whichever of these limits comes first.
BATCH_BYTES = 2**22
BATCH_DOCUMENTS = 10_000
# An interruption loses the work on about this much text at most.
SAVE_EVERY_BYTES = 2**26


class DocumentBatch(NamedTuple):
    """Consecutive documents of one file, and how many among them were skipped for each reason."""

    documents: list[bytes]
    skipped: collections.Counter[str]
    ends_file: bool


def in_batches(documents: Iterable[bytes | Skipped], done: int = 0) -> Iterator[DocumentBatch]:
    """Yields a file's documents in batches for the tokenizer, from after the first `done` of them."""
    batch = DocumentBatch([], collections.Counter(), ends_file=False)
    size = 0
    for document in documents:
        if done > 0:
            done -= isinstance(document, bytes)
        elif isinstance(document, Skipped):
            batch.skipped[document.value] += 1
        else:
            batch.documents.append(document)
            size += len(document)
            if size >= BATCH_BYTES or len(batch.documents) >= BATCH_DOCUMENTS:
                yield batch
                batch = DocumentBatch([], collections.Counter(), ends_file=False)
                size = 0
    yield batch._replace(ends_file=True)


def tokenize_files(
    selection: CorpusFiles,
    folder: Path,
    tokenizer: Tokenizer,
    field: str,
    validation_share: float,
    report: Callable[[int, int], None],
) -> TokenStore:
    """Makes a store from documents, or goes on from where an earlier call stopped.

    Args:
        selection: The files of documents.
        folder: A local folder that is new, empty, or left by an earlier call.
        tokenizer: It turns each document into tokens.
        field: The field of a record that holds its text.
        validation_share: The share of the text that is held out, if no file is meant for it.
        report: It is called after each batch, with the number of files finished and of tokens written.
    """
    vocabulary = tokenizer.vocabulary
    recipe = TextSettings(tokenizer=vocabulary.fingerprint, field=field, validation_share=validation_share)
    has_validation = bool(selection.files("validation"))
    splits = {file.path: split if has_validation else None for file, split in selection.splits.items()}
    wanted = Preparation.at_start(recipe, splits)

    with preparation.claim(folder) as saved:
        store = preparation.finished_store(folder, saved, wanted)
        if store is not None:
            return store

        holdout = Holdout(validation_share)
        if not has_validation and not (saved and saved.predates_holdout(wanted)):
            holdout = Holdout.plan(_documents(selection, field), validation_share)
            wanted = wanted.model_copy(update={"holdout": holdout.fingerprint})
        progress = preparation.resume(folder, wanted)
        with _open_splits(folder, progress) as outputs:
            writer = _Writer(folder, outputs, tokenizer, holdout, progress)
            for file in list(selection.splits)[progress.file :]:
                for batch in in_batches(read_documents(file.path, file.format, field), writer.progress.documents):
                    writer.write(batch, splits[file.path])
                    tokens = sum(writer.progress.bytes.values()) // vocabulary.numpy_dtype.itemsize
                    report(writer.progress.file, tokens)
                    writer.end_batch(batch)
            writer.save()
        _refuse_empty_splits(folder, writer.progress.bytes, has_validation)
        write_manifest(folder, vocabulary)
        return TokenStore.open(folder)


class _Writer:
    """Appends documents to the splits' files, and keeps the record of how far that has come."""

    def __init__(
        self,
        folder: Path,
        outputs: dict[Split, BinaryIO],
        tokenizer: Tokenizer,
        holdout: Holdout,
        progress: Preparation,
    ) -> None:
        self.progress = progress
        self._folder = folder
        self._outputs = outputs
        self._tokenizer = tokenizer
        self._holdout = holdout
        self._unsaved_bytes = 0

    def write(self, batch: DocumentBatch, split: Split | None) -> None:
        """Writes a batch to a split, or without one holds out its share."""
        if split is None:
            parts = [part for document in batch.documents for part in self._holdout.divide(document)]
        else:
            parts = [(split, document) for document in batch.documents]
        encoded: dict[Split, list[bytes]] = {name: [] for name in SPLITS}
        for (name, text), tokens in zip(parts, self._tokenizer.encode([text for _, text in parts]), strict=True):
            encoded[name].append(tokens.tobytes())
            self._unsaved_bytes += len(text)
        check_fences()
        for name, output in self._outputs.items():
            output.writelines(encoded[name])
        changes = {
            "documents": self.progress.documents + len(batch.documents),
            "bytes": {name: output.tell() for name, output in self._outputs.items()},
            "tally": self.progress.tally and _with_batch(self.progress.tally, encoded, batch.skipped),
        }
        self.progress = self.progress.model_copy(update=changes)

    def end_batch(self, batch: DocumentBatch) -> None:
        """Moves on to the next file if this one has ended, and saves if that is due."""
        if batch.ends_file:
            self.progress = self.progress.at_next_file()
        if self._unsaved_bytes >= SAVE_EVERY_BYTES:
            self.save()

    def save(self) -> None:
        """The tokens reach the disk first, so that the record never counts more than is there."""
        check_fences()
        for output in self._outputs.values():
            output.flush()
            os.fsync(output.fileno())
        self.progress.write(self._folder)
        self._unsaved_bytes = 0


def _with_batch(tally: Totals, encoded: dict[Split, list[bytes]], skipped: collections.Counter[str]) -> Totals:
    crc32 = dict(tally.crc32)
    for split in SPLITS:
        for tokens in encoded[split]:
            crc32[split] = zlib.crc32(tokens, crc32[split])
    documents = {split: tally.documents[split] + len(encoded[split]) for split in SPLITS}
    return Totals(documents=documents, skipped=collections.Counter(tally.skipped) + skipped, crc32=crc32)


def _documents(selection: CorpusFiles, field: str) -> Iterator[bytes]:
    for file in selection.splits:
        yield from (entry for entry in read_documents(file.path, file.format, field) if isinstance(entry, bytes))


@contextlib.contextmanager
def _open_splits(folder: Path, progress: Preparation) -> Iterator[dict[Split, BinaryIO]]:
    """Opens each split's file for appending. Before and after, it drops what was written since the last save."""
    progress.write(folder)
    try:
        with contextlib.ExitStack() as stack:
            outputs: dict[Split, BinaryIO] = {
                split: stack.enter_context(split_path(folder, split).open("ab")) for split in SPLITS
            }
            for split, output in outputs.items():
                output.truncate(progress.bytes[split])
                output.seek(0, os.SEEK_END)
            try:
                yield outputs
            finally:
                check_fences()  # Closing the files writes what they have buffered.
    finally:
        saved = Preparation.read(folder) or progress
        for split in SPLITS:
            os.truncate(split_path(folder, split), saved.bytes[split])


def _refuse_empty_splits(folder: Path, written: dict[Split, int], has_validation: bool) -> None:
    empty = [split for split in SPLITS if written[split] == 0]
    if not empty:
        return
    preparation.abandon(folder)
    if len(empty) == len(SPLITS):
        raise UserError("The corpus is empty: its files hold no text.")
    if has_validation:
        raise UserError(f"The files of the {empty[0]} split hold no text. Leave them out with --exclude, or add some.")
    raise UserError(f"{TOO_LITTLE} Give more, or change --validation-share.")
