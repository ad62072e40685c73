"""What a user is told about a corpus: what was read, skipped and left out, and how each split begins."""

from collections.abc import Mapping

import numpy as np

from attnres_jax.base.messages import note, warn
from attnres_jax.data.overlap import count_overlap
from attnres_jax.data.sources.corpus_files import CorpusFiles, describe_left_out
from attnres_jax.data.sources.file_formats import printable, some_of
from attnres_jax.data.store import TokenStore
from attnres_jax.data.tokenizers import Tokenizer
from attnres_jax.records.store import SPLITS, Split

_SHOWN_CHARACTERS = 160
_SHOWN_IDS = 24
_PURPOSES: dict[Split, str] = {"train": "training", "validation": "validation"}


def show_files(selection: CorpusFiles) -> None:
    """Says which files are read for which split, and which are left out and why."""
    for split, purpose in _PURPOSES.items():
        files = selection.files(split)
        for format in dict.fromkeys(file.format for file in files):
            alike = [file for file in files if file.format == format]
            note(f"Read for {purpose}, {_counted(len(alike), f'{format} file')}: {some_of(alike)}.")
    for line in describe_left_out(selection.left_out):
        note(line)


def show_warnings(selection: CorpusFiles) -> None:
    """Says what about the choice of files could mislead."""
    for warning in selection.warnings:
        warn(warning)


def show_counts(documents: Mapping[Split, int], skipped: Mapping[str, int]) -> None:
    """Says how many documents each split got, and how many were skipped for each reason."""
    note(f"Documents: {documents['train']:,} for training and {documents['validation']:,} for validation.")
    show_skipped(skipped)


def show_skipped(skipped: Mapping[str, int]) -> None:
    """Says how many documents were skipped for each reason, if any were."""
    if skipped:
        note("Skipped: " + ", ".join(f"{count:,} {reason}" for reason, count in skipped.items()) + ".")


def show_first_documents(store: TokenStore, tokenizer: Tokenizer | None) -> None:
    """Shows how each split begins, as decoded from the store, so that markup or a wrong tokenizer is plain to see."""
    for split in SPLITS:
        length = min(2 * _SHOWN_CHARACTERS, store.lengths[split])
        if length == 0:
            continue
        tokens = store.read(split, np.array([0]), length)[0].tolist()
        if tokenizer is None:
            note(f"First {_PURPOSES[split]} tokens: {' '.join(map(str, tokens[:_SHOWN_IDS]))}")
            continue
        separator = store.vocabulary.separator
        end = tokens.index(separator, 1) if separator in tokens[1:] else len(tokens)
        text = tokenizer.decode(tokens[:end])
        ellipsis = "..." if len(text) > _SHOWN_CHARACTERS else ""
        note(f"First {_PURPOSES[split]} document: {printable(text[:_SHOWN_CHARACTERS])}{ellipsis}")


def show_overlap(store: TokenStore, separator: int | None, only_if_found: bool = False) -> None:
    """Counts the validation documents that are also trained on, and warns if there are any."""
    if store.digests["train"] == store.digests["validation"]:
        warn("The training and validation tokens are identical. Runs refuse such a corpus.")
        return
    if separator is None:
        note("Documents that stand in both splits were not counted. That needs --tokenizer, or --separator ID.")
        return
    overlap = count_overlap(store, store, separator)
    checked = _counted(overlap.checked, "validation document")
    among = f"the {checked}" if overlap.is_complete else f"the first {checked}"
    if overlap.found:
        warn(f"Identical to a training document: {overlap.found:,} of {among}.")
    elif not only_if_found:
        note(f"Identical to a training document: none of {among}.")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
