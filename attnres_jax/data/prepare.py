"""Preparing a corpus: from the sources and options that a user names to a token store."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import is_remote, locate
from attnres_jax.base.progress import Bar
from attnres_jax.data.building import link_token_files, tokenize_files
from attnres_jax.data.sources import list_files
from attnres_jax.data.store import TokenStore
from attnres_jax.data.tokenizers import BYTES, load_tokenizer
from attnres_jax.records.store import Vocabulary


def prepare(
    sources: Sequence[str | Path],
    out: str | Path,
    *,
    tokenizer: str | None = None,
    separator: str | None = None,
    field: str = "text",
    validation_share: float = 0.01,
    dtype: str | None = None,
    vocab_size: int | None = None,
) -> TokenStore:
    """Makes a token store, or resumes making it, and shows the progress on stderr. `attnres prepare` calls this.

    Args:
        sources: Files of text, JSON Lines or Parquet, folders of them, or names such as `tfds:c4/en`.
        out: A local folder that is new, empty, or left by an earlier call.
        tokenizer: A Hugging Face name or file, or `bytes`, which is the default for documents.
        separator: The token that ends each document. By default it is the tokenizer's end-of-text token.
        field: The field of a record that holds its text.
        validation_share: The share of the documents that go to validation.
        dtype: `uint16` or `uint32`, if the sources are two flat files of tokens: training, then validation.
        vocab_size: The size of those files' vocabulary, if their tokenizer is not given.

    Returns:
        The whole store.

    Raises:
        UserError: The options do not fit together, or a source cannot be read.
    """
    if is_remote(out):
        raise UserError("Prepare into a local folder, then copy that to the object store.")
    folder = locate(out)
    listed = list_files([str(source) for source in sources])
    # The store may lie inside a source folder, and must not be read as a part of it.
    files = [file for file in listed if folder not in file.parents]

    if dtype:
        if len(files) != 2:
            raise UserError("With --dtype, give two files of tokens: training, then validation.")
        train, validation = files
        vocabulary = _vocabulary_of_token_files(dtype, tokenizer, separator, vocab_size)
        return link_token_files(train, validation, folder, vocabulary)

    if vocab_size:
        raise UserError("--vocab-size goes with --dtype.")
    if not 0 < validation_share < 1:
        raise UserError(f"--validation-share must be between 0 and 1, got {validation_share}.")
    loaded = load_tokenizer(tokenizer or BYTES, separator)
    with Bar("prepare", len(files)) as bar:

        def report(files_done: int, tokens: int) -> None:
            bar.show(files_done, f"file {files_done + 1}/{len(files)}  {tokens:,} tokens")

        return tokenize_files(files, folder, loaded, field, validation_share, report)


def _vocabulary_of_token_files(
    dtype: str, tokenizer: str | None, separator: str | None, vocab_size: int | None
) -> Vocabulary:
    if dtype not in ("uint16", "uint32"):
        raise UserError(f"--dtype must be uint16 or uint32, got '{dtype}'.")
    if tokenizer and not vocab_size:
        vocabulary = load_tokenizer(tokenizer, separator).vocabulary
        return vocabulary.model_copy(update={"dtype": dtype})
    if vocab_size and not tokenizer:
        fingerprint = hashlib.sha256(f"unknown:{vocab_size}".encode()).hexdigest()
        fields = {"name": "unknown", "size": vocab_size, "separator": None, "fingerprint": fingerprint, "dtype": dtype}
        return Vocabulary.model_validate(fields)
    raise UserError("With --dtype, give either the --tokenizer that made the files, or --vocab-size.")
