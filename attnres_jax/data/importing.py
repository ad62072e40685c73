"""Making a token store of token files that exist already. The user's files are checked, and never changed."""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path

from attnres_jax.base.errors import UserError
from attnres_jax.data import resuming
from attnres_jax.data.resuming import Preparation, TokenFilesRecipe
from attnres_jax.data.sources.selection import Selection
from attnres_jax.data.sources.token_files import TokenFile
from attnres_jax.data.store import TokenStore, split_path, write_manifest
from attnres_jax.records.store import SPLITS, Split, Vocabulary

type _Files = dict[Split, list[TokenFile]]


def import_token_files(
    selection: Selection,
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
        validation_share: The share of the tokens, at their end, that is held out if no file is meant for validation.
        report: It is called now and then, with the number of files finished and of tokens read.
    """
    files = {
        split: [TokenFile.open(file.path.resolve(), flat_dtype) for file in selection.files(split)] for split in SPLITS
    }
    _refuse_shared_files(files)
    all_files = files["train"] + files["validation"]
    if any(file.is_flat for file in all_files):
        vocabulary = _in_flat_dtype(vocabulary, flat_dtype)
    linked = [split for split in SPLITS if files["validation"] and len(files[split]) == 1 and files[split][0].is_flat]

    recipe = TokenFilesRecipe(**dict(vocabulary), files=[str(file.path) for file in all_files])
    if not files["validation"]:
        recipe = recipe.model_copy(update={"validation_share": validation_share})
    copied = {file.path: split for split in SPLITS if split not in linked for file in files[split]}
    wanted = Preparation.at_start(recipe, dict(copied))

    with resuming.claim(folder) as saved:
        store = resuming.finished_store(folder, saved, wanted)
        if store is not None:
            return store
        resuming.resume(folder, wanted)
        try:
            _write_splits(files, linked, folder, vocabulary, _training_tokens(files, validation_share), report)
        except UserError:
            resuming.abandon(folder)
            raise
        write_manifest(folder, vocabulary)
        return TokenStore.open(folder)


def _refuse_shared_files(files: _Files) -> None:
    shared = {file.path for file in files["train"]} & {file.path for file in files["validation"]}
    if shared:
        raise UserError(f"The training and validation tokens must be different files, but both are {min(shared)}.")


def _in_flat_dtype(vocabulary: Vocabulary, flat_dtype: str | None) -> Vocabulary:
    if flat_dtype == "uint16" and vocabulary.dtype == "uint32":
        raise UserError(
            f"A vocabulary of {vocabulary.size:,} does not fit into uint16. "
            "Give --dtype uint32, or the --tokenizer or --vocab-size that the files were made with."
        )
    return vocabulary.model_copy(update={"dtype": flat_dtype})


def _training_tokens(files: _Files, validation_share: float) -> int:
    """Returns how many tokens go to training. The rest, in the order of the files, go to validation."""
    count = sum(file.count for file in files["train"])
    if files["validation"]:
        return count
    held_out = math.ceil(validation_share * count)
    if held_out >= count:
        raise UserError(f"{count} tokens are too few to hold some out. Give more, or change --validation-share.")
    return count - held_out


def _write_splits(
    files: _Files,
    linked: list[Split],
    folder: Path,
    vocabulary: Vocabulary,
    training_tokens: int,
    report: Callable[[int, int], None],
) -> None:
    """Reads every token once, which checks it, and writes those of the splits that are not linked."""
    with contextlib.ExitStack() as stack:
        copied = [split for split in SPLITS if split not in linked]
        outputs = {split: stack.enter_context(split_path(folder, split).open("xb")) for split in copied}
        position = 0
        for number, file in enumerate(files["train"] + files["validation"]):
            for tokens in file.read(vocabulary.size):
                cut = max(training_tokens - position, 0)
                parts = {"train": tokens[:cut], "validation": tokens[cut:]}
                for split, output in outputs.items():
                    output.write(parts[split].astype(vocabulary.numpy_dtype).data)
                position += len(tokens)
                report(number, position)
    for split in linked:
        split_path(folder, split).symlink_to(files[split][0].path)
