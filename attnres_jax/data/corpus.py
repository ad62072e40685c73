"""From the setting `data.corpus` to a token store. Small text corpora are tokenized into the cache."""

import functools
import hashlib
import os
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

from attnres_jax import records
from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import cache_folder
from attnres_jax.config import STDLIB
from attnres_jax.data import store
from attnres_jax.data.store import TokenStore
from attnres_jax.data.tokenizers import ByteTokenizer

VALIDATION_SHARE = 0.05
MAX_TEXT_BYTES = 2**28  # Text is read whole, on every start, to notice changes.
# Tests, third-party code, and files that describe one machine's build.
_NOT_STDLIB = ("test", "idle_test", "site-packages", "dist-packages", "config-", "_sysconfigdata")


class MissingCorpusError(UserError):
    """`plan` can go on without a corpus; training cannot."""


@functools.cache
def open_corpus(corpus: str) -> TokenStore:
    """`corpus` is `stdlib`, a token store, a text file or a folder of text files."""
    if corpus == STDLIB:
        return _cached_store(stdlib_files(), "The standard library")
    path = records.locate(corpus)
    if not path.exists():
        raise MissingCorpusError(f"data.corpus: {path} does not exist. Make it with `attnres prepare`.")
    if (path / store.MANIFEST).exists() or store.split_path(path, "train").exists() or records.is_remote(path):
        return TokenStore.open(path)
    return _cached_store([path] if path.is_file() else list(_walk(path, skip=(".",))), f"data.corpus: {path}")


def stdlib_files() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    return [path for path in _walk(root, _NOT_STDLIB) if path.suffix == ".py"]


def split_documents(documents: list[bytes]) -> dict[store.Split, list[bytes]]:
    """Holds out whole documents in the order of their hashes; of a lone document, its end.

    Copies count once, so no document is on both sides. File names and their order do not matter.
    """
    unique = sorted(set(documents), key=lambda document: hashlib.sha256(document).digest())
    wanted = VALIDATION_SHARE * sum(map(len, unique))
    if len(unique) == 1:
        cut = len(unique[0]) - int(wanted)
        return {"train": [unique[0][:cut]], "validation": [unique[0][cut:]]}
    held_out: set[bytes] = set()
    for document in unique:
        if len(document) <= wanted:
            held_out.add(document)
            wanted -= len(document)
    held_out = held_out or {min(unique, key=len)}
    return {
        "train": [document for document in unique if document not in held_out],
        "validation": [document for document in unique if document in held_out],
    }


def _walk(root: Path, skip: tuple[str, ...]) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if not name.startswith(skip)]
        yield from (Path(folder, name) for name in names if not name.startswith(skip))


def _read_text(files: list[Path], source: str) -> list[bytes]:
    if sum(path.stat().st_size for path in files) > MAX_TEXT_BYTES:
        raise UserError(f"{source} has over {MAX_TEXT_BYTES >> 20} MB. Use `attnres prepare`.")
    documents = []
    for path in files:
        if path.suffix.lower() in (".jsonl", ".ndjson", ".parquet", ".gz", ".zst"):
            raise UserError(f"{source}: {path.name} is not plain text. Make a token store with `attnres prepare`.")
        document = path.read_bytes()
        if b"\0" in document:
            raise UserError(f"{source}: {path.name} is binary or UTF-16. A text corpus must be UTF-8.")
        if document.strip():
            documents.append(document)
    if not documents:
        raise UserError(f"{source} is empty: it holds no text.")
    return documents


def _cached_store(files: list[Path], source: str) -> TokenStore:
    splits = split_documents(_read_text(files, source))
    digest = hashlib.sha256()
    for split in store.SPLITS:
        digest.update(split.encode() + b"".join(hashlib.sha256(text).digest() for text in splits[split]))
    folder = cache_folder("corpora") / digest.hexdigest()[:16]
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            staged = Path(scratch, "store")
            staged.mkdir()
            for split, documents in splits.items():
                with store.split_path(staged, split).open("wb") as file:
                    file.writelines(tokens.tobytes() for tokens in ByteTokenizer().encode(documents))
            store.write_manifest(staged, ByteTokenizer.vocabulary)
            try:
                staged.rename(folder)
            except OSError:
                if not folder.exists():  # Otherwise another process made the same store first.
                    raise
    return TokenStore.open(folder)
