"""Preparing a corpus: from the sources and options that a user names to a token store.

Token files that exist already are checked, and never changed.
"""

import bisect
import contextlib
import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Bool

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import note
from attnres_jax.base.paths import check_fences, is_remote, locate
from attnres_jax.base.progress import Bar
from attnres_jax.data import preparation, summary
from attnres_jax.data.holdout import fingerprint_of, held_out_tokens
from attnres_jax.data.preparation import Preparation, TokenFileSettings
from attnres_jax.data.sources.corpus_files import CorpusFiles, SourceOptions, select
from attnres_jax.data.sources.token_files import TokenFile
from attnres_jax.data.store import TokenStore, has_manifest, split_path, verify, write_manifest
from attnres_jax.data.tokenizers import BYTES, Tokenizer, load_tokenizer, unknown_vocabulary
from attnres_jax.data.tokenizing import tokenize_files
from attnres_jax.records.store import SPLITS, Split, Vocabulary

# Batches hold token ids as int32.
_LARGEST_VOCABULARY = 2**31


type _Files = dict[Split, list[TokenFile]]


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
    train: Sequence[str | Path] = (),
    validation: Sequence[str | Path] = (),
    exclude: Sequence[str | Path] = (),
) -> TokenStore:
    """Makes a token store, or resumes making it, and reports on stderr what it read. `attnres prepare` calls this.

    Args:
        sources: Files of documents or of tokens, folders of them, patterns, or names such as `tfds:c4/en`. A store
            that is its own only source is checked whole.
        out: A local folder that is new, empty, or left by an earlier call.
        tokenizer: A Hugging Face name or file, or `bytes`, which is the default for documents.
        separator: The token that ends each document. By default it is the tokenizer's end-of-text token. For token
            files without a tokenizer it is an id, and serves only to count the documents that both splits have.
        field: The field of a record that holds its text.
        validation_share: The share that is held out, where no file is meant for validation.
        dtype: `uint16` or `uint32`, if the sources are flat files of tokens.
        vocab_size: The size of the token files' vocabulary, if their tokenizer is not given.
        train: Paths or patterns of files to train on, whatever their names say.
        validation: Paths or patterns of files to validate on, whatever their names say.
        exclude: Paths or patterns of files to leave out.

    Returns:
        The whole store.

    Raises:
        UserError: The options do not fit together, a source cannot be read, or its splits are not clear.
    """
    if is_remote(out):
        raise UserError("Prepare into a local folder, then copy that to the object store.")
    if dtype and dtype not in ("uint16", "uint32"):
        raise UserError(f"--dtype must be uint16 or uint32, got '{dtype}'.")
    if not 0 < validation_share < 1:
        raise UserError(f"--validation-share must be between 0 and 1, got {validation_share}.")
    folder = locate(out)
    names = _as_texts(sources)
    paths = [locate(name) for name in names if not is_remote(name)]
    if paths == [folder] and has_manifest(folder):
        return _verified(folder)
    _refuse_sources_in(folder, paths)

    wants_tokens = bool(dtype or vocab_size)
    options = SourceOptions(_as_texts(train), _as_texts(validation), _as_texts(exclude), wants_tokens)
    selection = select(names, options, store=folder)
    _refuse_sources_in(folder, [file.path for file in selection.splits])
    selection.check_has_training_data()
    if selection.holds_tokens:
        store = _from_token_files(selection, folder, tokenizer, separator, validation_share, dtype, vocab_size)
    else:
        loaded = load_tokenizer(tokenizer or BYTES, separator)
        store = _from_documents(selection, folder, loaded, field, validation_share)
    record = Preparation.read(folder)
    if record is not None and record.holdout is None and not selection.files("validation"):
        note(f"{folder} keeps the split that it was made with. A new folder gets pieces of the whole corpus held out.")
    return store


def _as_texts(paths: Sequence[str | Path]) -> list[str]:
    """A lone text is a sequence too, whose characters must not be taken for paths."""
    return [str(paths)] if isinstance(paths, str | Path) else [str(path) for path in paths]


def _refuse_sources_in(folder: Path, sources: list[Path]) -> None:
    """A source may lie there by way of a link, too."""
    real_folder = folder.resolve()
    if any(path.exists() and path.resolve().is_relative_to(real_folder) for path in sources):
        raise UserError(f"--out must not hold a source. Choose a new folder, such as {folder / 'store'}.")


def _verified(folder: Path) -> TokenStore:
    store = verify(folder)
    note("All tokens have the hashes that the store was made with.")
    return store


def _from_documents(
    selection: CorpusFiles, folder: Path, tokenizer: Tokenizer, field: str, validation_share: float
) -> TokenStore:
    with _announced(selection, validation_share) as show:
        store = tokenize_files(selection, folder, tokenizer, field, validation_share, show)
    record = Preparation.read(folder)
    if record is not None and record.tally is not None:
        summary.show_counts(record.tally.documents, record.tally.skipped)
    summary.show_first_documents(store, tokenizer)
    if selection.files("validation"):  # Otherwise the copies of a document are on one side.
        summary.show_overlap(store, store.vocabulary.separator)
    return store


def _from_token_files(
    selection: CorpusFiles,
    folder: Path,
    tokenizer_name: str | None,
    separator: str | None,
    validation_share: float,
    dtype: str | None,
    vocab_size: int | None,
) -> TokenStore:
    tokenizer = None
    if tokenizer_name and not vocab_size:
        tokenizer = load_tokenizer(tokenizer_name, separator)
        vocabulary = tokenizer.vocabulary
        separator_id = vocabulary.separator
    elif vocab_size and not tokenizer_name:
        if not 0 < vocab_size <= _LARGEST_VOCABULARY:
            raise UserError(f"--vocab-size must be between 1 and {_LARGEST_VOCABULARY:,}, got {vocab_size}.")
        vocabulary = unknown_vocabulary(vocab_size)
        separator_id = _as_id(separator, vocab_size)
    else:
        raise UserError(
            "For token files, give either the --tokenizer that made them, or --vocab-size. Flat ones also need --dtype."
        )

    with _announced(selection, validation_share) as show:
        store = import_token_files(selection, folder, vocabulary, dtype, validation_share, show)
    summary.show_first_documents(store, tokenizer)
    summary.show_overlap(store, separator_id)
    return store


def _as_id(separator: str | None, vocab_size: int) -> int | None:
    """Without a tokenizer a separator's text means nothing, and is ignored."""
    if separator is None or not re.fullmatch("[0-9]{1,10}", separator):
        return None
    if int(separator) >= vocab_size:
        raise UserError(f"--separator {separator} is beyond a vocabulary of {vocab_size}.")
    return int(separator)


@contextlib.contextmanager
def _announced(selection: CorpusFiles, validation_share: float) -> Iterator[Callable[[int, int], None]]:
    """Says what will be read, before hours are spent on it, and gives the function that shows the progress."""
    summary.show_files(selection)
    if not selection.files("validation"):
        note(f"No file is meant for validation, so {100 * validation_share:g}% of these is held out.")
    summary.show_warnings(selection)
    count = len(selection.splits)
    with Bar("prepare", count) as bar:

        def show(files_done: int, tokens: int) -> None:
            bar.show(files_done, f"file {files_done + 1}/{count}  {tokens:,} tokens")

        yield show


def import_token_files(
    selection: CorpusFiles,
    folder: Path,
    vocabulary: Vocabulary,
    flat_dtype: str | None,
    validation_share: float,
    report: Callable[[int, int], None],
) -> TokenStore:
    """Makes a store that links to a split's file if that is a single flat one, and otherwise holds a copy.

    Args:
        selection: The token files.
        folder: A local folder that is new, empty, or left by an earlier call.
        vocabulary: What the ids stand for.
        flat_dtype: The type of the tokens in files that have no header.
        validation_share: The share of the tokens that is held out if no file is meant for validation.
        report: It is called now and then, with the number of files finished and of tokens read.
    """
    files = {
        split: [TokenFile.open(file.path.resolve(), flat_dtype) for file in selection.files(split)] for split in SPLITS
    }
    _refuse_shared_files(files)
    all_files = files["train"] + files["validation"]
    for file in all_files:
        _refuse_narrow_type(file, vocabulary)
    if any(file.is_flat for file in all_files):
        vocabulary = vocabulary.model_copy(update={"dtype": flat_dtype})
    linked = [split for split in SPLITS if files["validation"] and len(files[split]) == 1 and files[split][0].is_flat]

    recipe = TokenFileSettings(**dict(vocabulary), files=[str(file.path) for file in all_files])
    if not files["validation"]:
        recipe = recipe.model_copy(update={"validation_share": validation_share})
    copied_splits = [split for split in SPLITS if split not in linked]
    copied = {file.path: split for split in copied_splits for file in files[split]}
    wanted = Preparation.at_start(recipe, dict(copied))

    with preparation.claim(folder) as saved:
        store = preparation.finished_store(folder, saved, wanted)
        if store is not None:
            return store
        count = sum(file.count for file in files["train"])
        if files["validation"]:
            held_out = [range(count, sum(file.count for file in all_files))]
        elif saved and saved.predates_holdout(wanted):
            held_out = [range(count - math.ceil(validation_share * count), count)]
        else:
            held_out = held_out_tokens(count, validation_share)
            wanted = wanted.model_copy(update={"holdout": fingerprint_of(held_out)})
        if not held_out:
            raise UserError(f"{count} tokens are too few to hold some out. Give more, or change --validation-share.")

        preparation.resume(folder, wanted)
        try:
            _write_splits(all_files, held_out, copied_splits, folder, vocabulary, report)
        except BaseException:
            preparation.abandon(folder)
            raise
        for split in linked:
            split_path(folder, split).symlink_to(files[split][0].path)
        write_manifest(folder, vocabulary)
        return TokenStore.open(folder)


def _refuse_shared_files(files: _Files) -> None:
    shared = {file.path for file in files["train"]} & {file.path for file in files["validation"]}
    if shared:
        raise UserError(f"The training and validation tokens must be different files, but both are {min(shared)}.")


def _refuse_narrow_type(file: TokenFile, vocabulary: Vocabulary) -> None:
    """Ids that did not fit have wrapped around, and now pass for other tokens."""
    # Text that was saved byte by byte has no separators, and needs no room for them.
    ids = vocabulary.size - (vocabulary.name == BYTES)
    if ids > 2 ** (8 * file.dtype.itemsize):
        wider = "Give --dtype uint32" if file.is_flat else "Save them from the tokenizer in a wider type"
        raise UserError(
            f"A vocabulary of {vocabulary.size:,} does not fit into {file.dtype.name}, the type of the tokens in "
            f"{file.path}. {wider}, or give the --tokenizer or --vocab-size that the files were made with."
        )


def _write_splits(
    files: list[TokenFile],
    held_out: list[range],
    splits: list[Split],
    folder: Path,
    vocabulary: Vocabulary,
    report: Callable[[int, int], None],
) -> None:
    """Reads every token once, which checks it, and writes those of `splits`. Positions count through all files."""
    with contextlib.ExitStack() as stack:
        outputs = {split: stack.enter_context(split_path(folder, split).open("xb")) for split in splits}
        position = 0
        for number, file in enumerate(files):
            for tokens in file.read(vocabulary.size):
                is_held_out = _mask(held_out, position, len(tokens))
                check_fences()
                for split, output in outputs.items():
                    part = tokens[is_held_out == (split == "validation")]
                    output.write(part.astype(vocabulary.numpy_dtype).data)
                position += len(tokens)
                report(number, position)


def _mask(ranges: list[range], first: int, count: int) -> Bool[np.ndarray, " count"]:
    """Tells for `count` positions from `first` on whether they lie in one of the sorted ranges."""
    mask = np.zeros(count, bool)
    begin = bisect.bisect_right(ranges, first, key=lambda one: one.stop)
    end = bisect.bisect_left(ranges, first + count, key=lambda one: one.start)
    for one in ranges[begin:end]:
        mask[max(one.start - first, 0) : one.stop - first] = True
    return mask
