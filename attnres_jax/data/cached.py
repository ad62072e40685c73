"""Token stores in the cache. Each is named after its documents, and is written anew whenever it is found damaged."""

import dataclasses
import hashlib
import tempfile
from collections.abc import Callable
from pathlib import Path

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import warn
from attnres_jax.base.paths import cache_folder
from attnres_jax.data.store import DamagedStoreError, TokenStore, has_manifest, split_path, write_manifest
from attnres_jax.data.tokenizers import tokenizer_of
from attnres_jax.data.tokenizing import in_batches
from attnres_jax.records.store import SPLITS, Split, StoreManifest, Vocabulary

type Documents = dict[Split, list[bytes]]


def cached_store(
    documents: Documents, read_again: Callable[[], Documents], vocabulary: Vocabulary
) -> tuple[TokenStore, bool]:
    """Opens the store of these documents in the cache, and tells whether it had to be made first.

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
        _write(current, folder, vocabulary)

    is_new = not has_manifest(folder)
    if is_new:
        _write(documents, folder, vocabulary)
    try:
        store = TokenStore.open(folder)
    except UserError as error:
        finding = error.finding if isinstance(error, DamagedStoreError) else f"{folder} cannot be opened."
        warn(f"{finding} It is only a cache, and is made again.")
        _write(documents, folder, vocabulary)
        store = TokenStore.open(folder)
    return dataclasses.replace(store, rebuild=rebuild), is_new


def _content_name(documents: Documents, vocabulary: Vocabulary) -> str:
    content = hashlib.sha256(vocabulary.fingerprint.encode())
    for split in SPLITS:
        content.update(split.encode())
        for document in documents[split]:
            content.update(hashlib.sha256(document).digest())
    return content.hexdigest()[:16]


def _write(documents: Documents, folder: Path, vocabulary: Vocabulary) -> None:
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
