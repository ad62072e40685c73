"""Making a token store of token files that exist already. The user's files are checked, and never changed."""

import bisect
import contextlib
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
from jaxtyping import Bool

from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import check_fences
from attnres_jax.data import preparation
from attnres_jax.data.holdout import fingerprint_of, held_out_tokens
from attnres_jax.data.preparation import Preparation, TokenFileSettings
from attnres_jax.data.sources.corpus_files import CorpusFiles
from attnres_jax.data.sources.token_files import TokenFile
from attnres_jax.data.store import TokenStore, split_path, write_manifest
from attnres_jax.data.tokenizers import BYTES
from attnres_jax.records.store import SPLITS, Split, Vocabulary

type _Files = dict[Split, list[TokenFile]]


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
