"""Making a token store from documents, or from token files that exist already."""

import contextlib
import hashlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from attnres_jax import records
from attnres_jax.base.errors import UserError
from attnres_jax.data import sources, store
from attnres_jax.data.store import SPLITS, Split, TokenStore, Vocabulary
from attnres_jax.data.tokenizers import Tokenizer

STATE = "prepare.json"
BATCH_BYTES = 2**22
SAVE_EVERY_BYTES = 2**26


def split_of(document: bytes, validation_share: float) -> Split:
    """Decided by content, so that copies of a document never end up on both sides."""
    return "validation" if int.from_bytes(hashlib.sha256(document).digest()[:8]) < validation_share * 2**64 else "train"


def prepare(
    files: Sequence[Path],
    folder: Path,
    tokenizer: Tokenizer,
    field: str,
    validation_share: float,
    report: Callable[[int, int], None],
) -> TokenStore:
    """Goes on from where an earlier call stopped. `report` gets the files done and the tokens written."""
    recipe = {"tokenizer": tokenizer.vocabulary.fingerprint, "field": field, "validation_share": validation_share}
    stamps = [[str(file), file.stat().st_size, file.stat().st_mtime_ns] for file in files]
    state = _resume(folder, recipe, stamps)
    if (folder / store.MANIFEST).exists():
        return TokenStore.open(folder)
    with contextlib.ExitStack() as stack:
        outputs = {split: stack.enter_context(store.split_path(folder, split).open("ab")) for split in SPLITS}
        for split, output in outputs.items():
            if output.tell() < state["bytes"][split]:
                raise UserError(f"{output.name} was cut short. Delete {folder} and start again.")
            output.truncate(state["bytes"][split])
            output.seek(0, os.SEEK_END)

        records.write(folder / STATE, state)
        unsaved, item_size = 0, tokenizer.vocabulary.numpy_dtype.itemsize
        for index, done, batch in _batches(files, field, state["file"], state["documents"]):
            if index != state["file"]:
                state |= {"file": index, "file_start": state["bytes"]}
            for document, tokens in zip(batch, tokenizer.encode(batch), strict=True):
                outputs[split_of(document, validation_share)].write(tokens.tobytes())
            state |= {"documents": done, "bytes": {split: output.tell() for split, output in outputs.items()}}
            if (unsaved := unsaved + sum(map(len, batch))) >= SAVE_EVERY_BYTES:
                for output in outputs.values():
                    output.flush()
                    os.fsync(output.fileno())
                records.write(folder / STATE, state)
                unsaved = 0
            report(index, sum(state["bytes"].values()) // item_size)
        empty = [split for split, output in outputs.items() if not output.tell()]
    if empty:
        for path in (*(store.split_path(folder, split) for split in SPLITS), folder / STATE):
            path.unlink()
        advice = "Give more documents, or change --validation-share."
        raise UserError("The corpus is empty." if len(empty) == 2 else f"No document fell into {empty[0]}. {advice}")
    store.write_manifest(folder, tokenizer.vocabulary)
    return TokenStore.open(folder)


def adopt(train: Path, validation: Path, folder: Path, vocabulary: Vocabulary) -> TokenStore:
    """Links flat token files into a store. They are checked, and neither copied nor changed."""
    files = {"train": train.resolve(), "validation": validation.resolve()}
    if files["train"] == files["validation"]:
        raise UserError("The training and validation tokens must be different files.")
    for path in files.values():
        if not path.stat().st_size or path.stat().st_size % vocabulary.numpy_dtype.itemsize:
            raise UserError(f"{path} is empty, truncated, or not {vocabulary.dtype}.")
        if (largest := int(np.memmap(path, vocabulary.numpy_dtype, "r").max())) >= vocabulary.size:
            raise UserError(f"{path} holds the token {largest}, beyond a vocabulary of {vocabulary.size}.")
    _resume(folder, {**vocabulary.to_json(), "files": list(map(str, files.values()))}, [])
    for split in (split for split in SPLITS if not store.split_path(folder, split).is_symlink()):
        store.split_path(folder, split).symlink_to(files[split])
    store.write_manifest(folder, vocabulary)
    return TokenStore.open(folder)


def _resume(folder: Path, recipe: records.Record, stamps: list[list[object]]) -> records.Record:
    """A file that was not finished may have changed, as when a bad record was mended; it is read anew."""
    nothing = dict.fromkeys(SPLITS, 0)
    fresh = {"recipe": recipe, "files": stamps, "file": 0, "documents": 0, "bytes": nothing, "file_start": nothing}
    state = records.claim(folder, STATE)
    is_whole = (folder / store.MANIFEST).exists()
    if state is not None and (is_whole or any(state["bytes"].values())):
        finished = max(len(stamps), len(state["files"])) if is_whole else state["file"]
        if state["recipe"] != recipe or state["files"][:finished] != stamps[:finished]:
            raise UserError(f"{folder} was made from other files or settings. Choose a new folder.")
        is_unchanged = state["files"][: finished + 1] == stamps[: finished + 1]
        return {**state, "files": stamps} | ({} if is_unchanged else {"documents": 0, "bytes": state["file_start"]})
    records.write(folder / STATE, fresh)
    return fresh


def _batches(files: Sequence[Path], field: str, first_file: int, skip: int) -> Iterator[tuple[int, int, list[bytes]]]:
    """The file's index, how many of its documents are read with this batch, and the batch."""
    for index in range(first_file, len(files)):
        done = skip if index == first_file else 0
        batch, size = [], 0
        for document in itertools.islice(sources.read_documents(files[index], field), done, None):
            batch.append(document)
            done, size = done + 1, size + len(document)
            if size >= BATCH_BYTES or len(batch) >= 10_000:
                yield index, done, batch
                batch, size = [], 0
        yield index, done, batch
