"""From the setting `data.corpus` to a token store.

A small text corpus needs no preparing: it is tokenized as bytes into the cache. Which of its bytes are read, and how
they are split, enters the identity of every run that uses it.
"""

import functools
import hashlib
import os
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import cache_folder, is_remote, locate
from attnres_jax.config import STDLIB
from attnres_jax.data.sources import list_files, read_documents
from attnres_jax.data.store import TokenStore, has_manifest, split_path, write_manifest
from attnres_jax.data.tokenizers import ByteTokenizer, Tokenizer, tokenizer_of
from attnres_jax.records.store import SPLITS, Split, Vocabulary

VALIDATION_SHARE = 0.05
# Text is read whole, on every start, in order to notice changes.
MAX_TEXT_BYTES = 2**28
# The beginnings of the names of tests, of third-party code, and of files that describe one machine's build.
_NOT_STDLIB = ("test", "idle_test", "site-packages", "dist-packages", "config-", "_sysconfigdata")
_NOT_PLAIN_TEXT = (".jsonl", ".ndjson", ".parquet", ".gz", ".zst")


class MissingCorpusError(UserError):
    """The corpus does not exist. A plan can go on without it, but training cannot."""


@functools.cache
def open_corpus(corpus: str) -> TokenStore:
    """Returns the tokens of a corpus. A process opens each corpus once.

    Args:
        corpus: `stdlib`, or the path of a token store, of a text file or of a folder of text files.

    Raises:
        MissingCorpusError: Nothing is at that path.
        UserError: What is there is neither a sound store nor plain text.
    """
    if corpus == STDLIB:
        return _cached_store(stdlib_files(), "The standard library")
    path = locate(corpus)
    if not path.exists():
        raise MissingCorpusError(f"data.corpus: {path} does not exist. Make it with `attnres prepare`.")
    if has_manifest(path) or split_path(path, "train").exists() or is_remote(path):
        return TokenStore.open(path)
    files = [path] if path.is_file() else list(_walk(path, skipped_prefixes=(".",)))
    return _cached_store(files, f"data.corpus: {path}")


@functools.cache
def open_validation_set(corpus: str, vocabulary: Vocabulary) -> TokenStore:
    """Returns a store whose validation split is a further validation set for runs with this vocabulary.

    Args:
        corpus: A token store or `stdlib`, of which the validation split is taken, or documents, which are taken whole.
        vocabulary: That of the run's own corpus.

    Raises:
        MissingCorpusError: Nothing is at that path.
        UserError: It cannot be read, or its tokens come from another tokenizer.
    """
    path = locate(corpus)
    if corpus != STDLIB and not path.exists():
        raise MissingCorpusError(f"data.eval_corpora: {path} does not exist.")
    if corpus == STDLIB or has_manifest(path) or is_remote(path):
        store = open_corpus(corpus)
        if store.vocabulary.fingerprint != vocabulary.fingerprint:
            raise UserError(f"data.eval_corpora: {corpus} was made with another tokenizer than data.corpus.")
        return store
    documents = [document for file in list_files([str(path)]) for document in read_documents(file, "text")]
    splits: dict[Split, list[bytes]] = {"train": [], "validation": documents}
    folder = cache_folder("corpora") / f"{_content_name(splits)}-{vocabulary.fingerprint[:16]}"
    if not folder.exists():
        _write_store(splits, folder, tokenizer_of(vocabulary))
    return TokenStore.open(folder)


def stdlib_files() -> list[Path]:
    """Returns the source files of the running Python's standard library, which make up the built-in corpus."""
    root = Path(sysconfig.get_path("stdlib"))
    return [path for path in _walk(root, _NOT_STDLIB) if path.suffix == ".py"]


def split_documents(documents: list[bytes]) -> dict[Split, list[bytes]]:
    """Holds out whole documents for validation, in the order of their hashes. Of a lone document it holds out the end.

    Copies count once, so no document is on both sides. File names and their order do not matter.
    """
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


def _walk(root: Path, skipped_prefixes: tuple[str, ...]) -> Iterator[Path]:
    """Yields the files under `root`, without the files and folders whose names start with one of the prefixes."""
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if not name.startswith(skipped_prefixes)]
        for name in names:
            if not name.startswith(skipped_prefixes):
                yield Path(folder, name)


def _read_documents(files: list[Path], label: str) -> list[bytes]:
    """Returns the bytes of each file that is not blank. `label` names the corpus in messages."""
    if sum(path.stat().st_size for path in files) > MAX_TEXT_BYTES:
        raise UserError(f"{label} has over {MAX_TEXT_BYTES // 2**20} MB. Use `attnres prepare`.")
    documents = []
    for path in files:
        if path.suffix.lower() in _NOT_PLAIN_TEXT:
            raise UserError(f"{label}: {path.name} is not plain text. Make a token store with `attnres prepare`.")
        document = path.read_bytes()
        if b"\0" in document:
            raise UserError(f"{label}: {path.name} is binary or UTF-16. A text corpus must be UTF-8.")
        if document.strip():
            documents.append(document)
    if not documents:
        raise UserError(f"{label} is empty: it holds no text.")
    return documents


def _cached_store(files: list[Path], label: str) -> TokenStore:
    """Opens the store of these text files in the cache, and makes it if their content is new."""
    splits = split_documents(_read_documents(files, label))
    folder = cache_folder("corpora") / _content_name(splits)
    if not folder.exists():
        _write_store(splits, folder, ByteTokenizer())
    return TokenStore.open(folder)


def _content_name(splits: dict[Split, list[bytes]]) -> str:
    content = hashlib.sha256()
    for split in SPLITS:
        content.update(split.encode())
        for document in splits[split]:
            content.update(_digest(document))
    return content.hexdigest()[:16]


def _write_store(splits: dict[Split, list[bytes]], folder: Path, tokenizer: Tokenizer) -> None:
    """Builds the store beside `folder` and then renames it, so that other processes see all of it or nothing."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        staged = Path(scratch, "store")
        staged.mkdir()
        for split, documents in splits.items():
            with split_path(staged, split).open("wb") as file:
                file.writelines(tokens.tobytes() for tokens in tokenizer.encode(documents))
        write_manifest(staged, tokenizer.vocabulary)
        try:
            staged.rename(folder)
        except OSError:
            if not folder.exists():  # Otherwise another process made the same store first.
                raise
