"""From the settings `data.corpus`, `data.mixture` and `data.eval_corpora` to token stores.

A small corpus needs no preparing: its documents are read as `attnres prepare` reads them, and tokenized into the cache.
Which of its bytes are read, and how they are split, enters the identity of every run that uses it.
"""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import math
import os
import re
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from attnres_jax.base.errors import AbsentError, UserError
from attnres_jax.base.messages import note, warn
from attnres_jax.base.paths import cache_folder, is_remote, locate
from attnres_jax.config import STDLIB, DataConfig
from attnres_jax.data import packing, summary
from attnres_jax.data.holdout import TOO_LITTLE, Holdout
from attnres_jax.data.mixture import Corpus, Mixture, Part
from attnres_jax.data.preparation import Preparation
from attnres_jax.data.sources.corpus_files import CorpusFiles, SourceOptions, select
from attnres_jax.data.sources.documents import TEXT_PIECE_CHARACTERS, Skipped, read_documents
from attnres_jax.data.sources.file_formats import Format, NoSuchSourceError, SourceFile, format_of, list_files
from attnres_jax.data.store import (
    DamagedStoreError,
    TokenStore,
    checksums_path,
    has_manifest,
    split_path,
    write_manifest,
)
from attnres_jax.data.tokenizers import ByteTokenizer, tokenizer_of
from attnres_jax.data.tokenizing import in_batches
from attnres_jax.records.store import SPLITS, Split, StoreManifest, Vocabulary

VALIDATION_SHARE = 0.05
# Documents are read whole into memory, on every start, in order to notice changes.
MAX_TEXT_BYTES = 2**28
MAX_DOCUMENTS = 2**21
_FIELD = "text"
# The beginnings of the names of tests, of third-party code, and of files that describe one machine's build.
_NOT_STDLIB = ("test", "idle_test", "site-packages", "dist-packages", "config-", "_sysconfigdata")

type _Files = dict[Split, list[SourceFile]]
type Documents = dict[Split, list[bytes]]


class MissingCorpusError(AbsentError):
    """Unlike a corpus that cannot be read, one that is missing does not stop a plan."""


class _Reading(NamedTuple):
    documents: Documents
    skipped: collections.Counter[str]


@functools.cache
def open_corpus(corpus: str) -> TokenStore:
    """Returns the tokens of a corpus. A process opens each corpus once.

    Args:
        corpus: `stdlib`, the path of a token store, or a file, folder or pattern of documents.

    Raises:
        MissingCorpusError: Nothing is at that path.
        UserError: What is there is neither a sound store nor documents that can be read without options.
    """
    if corpus == STDLIB:
        store, _ = _cached_store(_stdlib_documents(), _stdlib_documents, ByteTokenizer.vocabulary)
        return store
    path = locate(corpus)
    with _errors_of("data.corpus", path):
        if _is_store(path):
            return TokenStore.open(path)
        selection = _select_for_training(path)
        reading = _read_corpus(selection)
        store, is_new = _cached_store(
            reading.documents, lambda: _read_corpus(selection).documents, ByteTokenizer.vocabulary
        )

    if is_new and not _is_plain_text(selection):
        note(f"data.corpus: {path}")
        summary.show_files(selection)
        summary.show_counts({split: len(reading.documents[split]) for split in SPLITS}, reading.skipped)
        summary.show_first_documents(store, ByteTokenizer())
    summary.show_warnings(selection)
    if selection.files("validation"):
        summary.show_overlap(store, store.vocabulary.separator, only_if_found=not is_new)
    return store


def open_data(data: DataConfig) -> Corpus:
    """Returns what a run trains on, be it `data.corpus` or `data.mixture`. It raises what `open_corpus` does."""
    if not data.mixture:
        return open_corpus(data.corpus)
    try:
        stores = {corpus: open_corpus(corpus) for corpus in data.mixture}
    except UserError as error:
        error.args = (str(error).replace("data.corpus", "data.mixture"),)  # Its class tells a plan whether to go on.
        raise
    for one, other in itertools.combinations(stores, 2):
        if stores[one].vocabulary.fingerprint != stores[other].vocabulary.fingerprint:
            names = " and ".join(Path(stores[corpus].vocabulary.name).name for corpus in (one, other))
            raise UserError(f"data.mixture: {one} and {other} have different tokenizers ({names}). Prepare them alike.")
        if stores[one].digests["train"] == stores[other].digests["train"]:
            raise UserError(f"data.mixture: {one} and {other} hold the same text. List it once.")
    if len(stores) == 1:
        return stores.popitem()[1]

    total = math.fsum(data.mixture.values())
    parts: list[Part] = []
    for corpus in sorted(stores, key=lambda corpus: stores[corpus].digests["train"]):
        name = _free_name(corpus, taken=[*data.eval_corpora, *(part.name for part in parts)])
        parts.append(Part(name, corpus, stores[corpus], data.mixture[corpus] / total))
    return Mixture(tuple(parts), data.context)


def _free_name(corpus: str, taken: Sequence[str]) -> str:
    """Names a corpus by its file or folder, in the letters that `data.eval_corpora` allows."""
    stem = re.sub(r"[^\w-]+", "_", Path(corpus).name.partition(".")[0]).strip("_-")[:40] or "corpus"
    candidates = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return next(name for name in candidates if name not in taken)


@functools.cache
def open_validation_set(corpus: str, vocabulary: Vocabulary) -> TokenStore:
    """Returns a store whose validation split is a further validation set for runs with this vocabulary.

    Args:
        corpus: A token store or `stdlib`, of which the validation split is taken, or documents. Those are taken whole,
            unless some of their files are named as validation or test data.
        vocabulary: That of the run's own corpus, with whose tokenizer documents are tokenized.

    Raises:
        MissingCorpusError: Nothing is at that path.
        UserError: It cannot be read, or its tokens come from another tokenizer.
    """
    path = locate(corpus)
    with _errors_of("data.eval_corpora", path):
        if corpus == STDLIB or _is_store(path):
            store = open_corpus(STDLIB) if corpus == STDLIB else TokenStore.open(path)
            if store.vocabulary.fingerprint != vocabulary.fingerprint:
                raise UserError(f"{corpus} was made with another tokenizer than data.corpus.")
            return store
        selection = _select(path)
        files: _Files = {"train": [], "validation": selection.files("validation") or selection.files("train")}
        reading = _read(files)
        store, is_new = _cached_store(reading.documents, lambda: _read(files).documents, vocabulary)

    if is_new:
        scored = files["validation"]
        unread = dict.fromkeys(selection.splits.keys() - set(scored), "training data")
        note(f"data.eval_corpora: {path}")
        summary.show_files(CorpusFiles(dict.fromkeys(scored, "validation"), selection.left_out | unread, warnings=[]))
        summary.show_skipped(reading.skipped)
    return store


def open_stdlib(vocabulary: Vocabulary) -> TokenStore:
    """Returns a store whose validation split is that of the built-in corpus, in any tokenizer's tokens."""

    def held_out() -> Documents:
        texts = [document.decode(errors="replace").encode() for document in _stdlib_documents()["validation"]]
        return {"train": [], "validation": texts}

    store, _ = _cached_store(held_out(), held_out, vocabulary)
    return store


def open_corpus_of_run(data: DataConfig, fingerprints: Mapping[str, str]) -> Corpus | None:
    """Returns a stored run's corpus, split as it was for that run, or None if it no longer gives that validation set.

    Raises:
        UserError: The corpus is gone or cannot be read.
    """

    def is_the_runs(store: Corpus) -> bool:
        return packing.fingerprints(store, data)["eval_set"] == fingerprints["eval_set"]

    try:
        store = open_data(data)
    except UserError:
        earlier = next(filter(is_the_runs, earlier_splits(data.corpus)), None)
        if earlier is None:
            raise
        return earlier
    return store if is_the_runs(store) else next(filter(is_the_runs, earlier_splits(data.corpus)), None)


@functools.cache
def earlier_splits(corpus: str) -> list[TokenStore]:
    """Returns a corpus of documents as version 0.1 may have split it, for the runs that were trained then.

    That split it as `stdlib` is, and took a folder of plain text whole, with its README.
    """
    if corpus == STDLIB or is_remote(corpus) or _is_store(locate(corpus)):
        return []
    path = locate(corpus)
    stores = []
    for find_files in (
        lambda: _select_for_training(path).files("train"),
        lambda: [file for file in list_files([str(path)]) if file.format == Format.TEXT],
    ):
        with contextlib.suppress(UserError):  # What cannot be read in this way was not trained on in this way.
            files = find_files()
            if files:
                read = functools.partial(_whole_documents, files)
                stores.append(_cached_store(read(), read, ByteTokenizer.vocabulary)[0])
    return stores


def source_files(corpus: str, split: Split) -> list[Path]:
    """Returns the files from which `data.corpus` takes a split, or a further validation set its text.

    A file of which a share is held out serves both splits. A store knows its files by the record of its preparation.
    """
    if corpus == STDLIB:
        return stdlib_files()
    path = locate(corpus)
    if _is_store(path):
        record = Preparation.read_if_intact(path)
        return record.files_for(split) if record else []
    selection = _select_for_training(path) if split == "train" else _select(path)
    return [file.path for file in selection.files(split) or selection.files("train")]


def stdlib_files() -> list[Path]:
    """Returns the source files of the running Python's standard library, which make up the built-in corpus."""
    files = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = [name for name in subfolders if not name.startswith(_NOT_STDLIB)]
        files += [Path(folder, name) for name in names if name.endswith(".py") and not name.startswith(_NOT_STDLIB)]
    return files


def split_whole_documents(documents: list[bytes]) -> Documents:
    """The split of `stdlib`: whole documents in the order of their hashes, or the end of a lone one."""
    unique = sorted(set(documents), key=_digest)
    wanted_bytes = VALIDATION_SHARE * sum(len(document) for document in unique)
    if len(unique) == 1:
        (document,) = unique
        cut = len(document) - int(wanted_bytes)
        return {"train": [document[:cut]], "validation": [document[cut:]]}

    held_out = set()
    for document in unique:
        if len(document) <= wanted_bytes:
            held_out.add(document)
            wanted_bytes -= len(document)
    if not held_out:
        held_out.add(min(unique, key=len))
    return {
        "train": [document for document in unique if document not in held_out],
        "validation": [document for document in unique if document in held_out],
    }


def _digest(document: bytes) -> bytes:
    return hashlib.sha256(document).digest()


def _stdlib_documents() -> Documents:
    """The built-in corpus is the bytes of its files, whichever encoding each of them declares."""
    contents = [path.read_bytes() for path in stdlib_files()]
    documents = [content for content in contents if content.strip()]
    if not documents:
        raise UserError("This Python came without the source of its standard library. Set data.corpus.")
    return split_whole_documents(documents)


@contextlib.contextmanager
def _errors_of(setting: str, path: Path) -> Iterator[None]:
    """Names the setting in each error. The reader's advice is in flags, so it also says whose those are."""
    try:
        yield
    except NoSuchSourceError:
        advice = "Name a text, or a store made by `attnres prepare`."
        raise MissingCorpusError(f"{setting}: {path} does not exist. {advice}") from None
    except UserError as error:
        has_flags = " --" in str(error) and "attnres prepare" not in str(error)
        advice = f" That takes `attnres prepare`, whose store can then be named in {setting}." if has_flags else ""
        raise UserError(f"{setting}: {error}{advice}") from None


def _is_store(path: Path) -> bool:
    """Even what is left of a store counts as one, so that its remains are never read as text."""
    if is_remote(path):
        if not path.exists():
            raise NoSuchSourceError
        return True
    files = [find(path, split) for find in (split_path, checksums_path) for split in SPLITS]
    return os.path.isdir(path) and (has_manifest(path) or any(os.path.lexists(file) for file in files))


def _select(path: Path, train: Sequence[str] = ()) -> CorpusFiles:
    selection = select([str(path)], SourceOptions(train))
    if selection.holds_tokens:
        raise UserError(f"{path} holds token files. Make a store of them with `attnres prepare`.")
    return selection


def _select_for_training(path: Path) -> CorpusFiles:
    """To name a lone text as the corpus is to say that it is trained on, whatever it is called."""
    selection = _select(path, train=["*"] if format_of(path) == Format.TEXT else ())
    selection.check_has_training_data()
    return selection


def _is_plain_text(selection: CorpusFiles) -> bool:
    """Tells whether every file was read as the text that it is, of which there is nothing to report."""
    is_all_text = all(file.format == Format.TEXT for file in selection.splits)
    return is_all_text and not selection.left_out and not selection.files("validation")


def _read_corpus(selection: CorpusFiles) -> _Reading:
    reading = _read({split: selection.files(split) for split in SPLITS})
    if selection.files("validation"):
        return reading
    holdout = Holdout.plan(reading.documents["train"], VALIDATION_SHARE)
    parts: Documents = {split: [] for split in SPLITS}
    for document in reading.documents["train"]:
        for split, part in holdout.divide(document):
            parts[split].append(part)
    if not parts["validation"]:
        raise UserError(TOO_LITTLE)
    return _Reading(parts, reading.skipped)


def _whole_documents(files: list[SourceFile]) -> Documents:
    documents, _ = _read({"train": files, "validation": []}, piece_characters=MAX_TEXT_BYTES + 1)
    return split_whole_documents(documents["train"])


def _read(files: _Files, piece_characters: int = TEXT_PIECE_CHARACTERS) -> _Reading:
    too_large = UserError(
        f"It has over {MAX_TEXT_BYTES // 2**20} MB or {MAX_DOCUMENTS:,} documents. Use `attnres prepare`."
    )
    if sum(file.size for split in SPLITS for file in files[split]) > MAX_TEXT_BYTES:
        raise too_large
    reading = _Reading({split: [] for split in SPLITS}, collections.Counter())
    size = 0
    count = 0
    for split in SPLITS:
        for file in files[split]:
            for document in read_documents(file.path, file.format, _FIELD, piece_characters):
                if isinstance(document, Skipped):
                    reading.skipped[document.value] += 1
                else:
                    reading.documents[split].append(document)
                    size += len(document)
                count += 1
                if size > MAX_TEXT_BYTES or count > MAX_DOCUMENTS:
                    raise too_large
        if files[split] and not reading.documents[split]:
            raise UserError(f"Its {split} split is empty: {files[split][0].path} and any other files hold no text.")
    return reading


def _cached_store(
    documents: Documents, read_again: Callable[[], Documents], vocabulary: Vocabulary
) -> tuple[TokenStore, bool]:
    """Opens the store of these documents in the cache, and tells whether it had to be made first.

    It is named after its documents, and is written anew whenever it is found damaged.

    Args:
        documents: The documents of each split.
        read_again: It returns them again, so that a run can rebuild the store without keeping them in memory.
        vocabulary: That of the tokenizer, which is loaded only if the store must be made.
    """
    name = _content_name(documents, vocabulary)
    folder = cache_folder("corpora") / name

    def rebuild() -> None:
        current = read_again()
        if _content_name(current, vocabulary) != name:
            raise UserError(f"The cached tokens in {folder} are damaged, and their text has changed since the start.")
        _write_to_cache(current, folder, vocabulary)

    is_new = not has_manifest(folder)
    if is_new:
        _write_to_cache(documents, folder, vocabulary)
    try:
        store = TokenStore.open(folder)
    except UserError as error:
        finding = error.finding if isinstance(error, DamagedStoreError) else f"{folder} cannot be opened."
        warn(f"{finding} It is only a cache, and is made again.")
        _write_to_cache(documents, folder, vocabulary)
        store = TokenStore.open(folder)
    return dataclasses.replace(store, rebuild=rebuild), is_new


def _content_name(documents: Documents, vocabulary: Vocabulary) -> str:
    content = hashlib.sha256(vocabulary.fingerprint.encode())
    for split in SPLITS:
        content.update(split.encode())
        for document in documents[split]:
            content.update(hashlib.sha256(document).digest())
    return content.hexdigest()[:16]


def _write_to_cache(documents: Documents, folder: Path, vocabulary: Vocabulary) -> None:
    """Builds the store beside `folder` and moves its files in. Other processes that do so too write the same bytes."""
    tokenizer = tokenizer_of(vocabulary)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        staged = Path(scratch)
        for split in SPLITS:
            with split_path(staged, split).open("wb") as file:
                for batch in in_batches(documents[split]):
                    file.writelines(tokens.tobytes() for tokens in tokenizer.encode(batch.documents))
        write_manifest(staged, tokenizer.vocabulary)
        for path in sorted(staged.iterdir(), key=lambda path: path.name == StoreManifest.FILE):
            path.replace(folder / path.name)
