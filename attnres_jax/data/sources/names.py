"""Which split a file's name says that it belongs to."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Literal

from attnres_jax.data.sources.formats import is_code

type SplitName = Literal["train", "validation", "test", "several"]

HELD_OUT: tuple[SplitName, ...] = ("validation", "test")
_SPLIT_BY_WORD: dict[str, SplitName] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "devtest", "eval", "heldout", "holdout"), "test"),
}
_WORD = re.compile(r"[A-Z]+(?![^\W\d_A-Z])|[^\W\d_][^\W\d_A-Z]*")
_TFDS_SHARD = re.compile(r"-(\w+)\.[a-z_]+-\d+-of-\d+$")


def split_named(name: PurePath) -> SplitName | None:
    """Returns the split that a path names, if any. A name such as `train_test.csv` gives `several`."""
    part = _naming_part(name)
    if part is None:
        return None
    text = name.parts[part]
    shard = _TFDS_SHARD.search(text)  # Before its split stands the dataset's name, which may hold any word.
    splits = _splits_in(shard.group(1) if shard else text)
    return "several" if len(splits) > 1 else next(iter(splits), None)


def is_laid_out_by_split(names: Sequence[PurePath]) -> bool:
    """Tells whether these text files are named after splits, and do not just happen to hold such words.

    Among books and programs there are names like `a_test_of_wills.txt` and `train.py`, which mean no split.
    """
    splits = {name: split_named(name) for name in names}
    if all(split not in (None, "several") for split in splits.values()):
        return True
    prose = [name for name in names if not is_code(name)]
    held_out = [name for name in prose if splits[name] in HELD_OUT]
    others = {_skeleton(name) for name in prose if splits[name] not in HELD_OUT}
    return any(_skeleton(name) in others or _is_plainly_named(name) for name in held_out)


def _naming_part(name: PurePath) -> int | None:
    """Returns which part of a path decides: a folder such as `train`, else the file, else one like `train_data`."""
    folders = range(len(name.parts) - 1)
    exact_folders = [index for index in folders if _is_split_word(name.parts[index])]
    file = [] if is_code(name) else [len(name.parts) - 1]
    return next((index for index in [*exact_folders, *file, *folders] if _splits_in(name.parts[index])), None)


def _is_plainly_named(name: PurePath) -> bool:
    """This holds for `test.txt`, `wiki.valid.raw` and `test/a.txt`. A folder `dev` is too often something else."""
    first = name.parts[0]
    if len(name.parts) > 1:
        return _is_split_word(first) and first.lower() != "dev"
    return any(_is_split_word(piece) for piece in first.split("."))


def _skeleton(name: PurePath) -> tuple[str, ...]:
    """Returns what `wiki_train_07.txt` and `wiki_test.txt` have in common, as do `en/train/a` and `en/test/b`."""
    part = _naming_part(name)
    kept = name.parts if part is None else name.parts[: part + 1]
    return tuple(word for word in _words("/".join(kept)) if word not in _SPLIT_BY_WORD)


def _is_split_word(text: str) -> bool:
    words = [word for word in _words(text) if word != "split"]  # Spark names its folders `split=train`.
    return len(words) == 1 and words[0] in _SPLIT_BY_WORD


def _splits_in(text: str) -> set[SplitName]:
    return {_SPLIT_BY_WORD[word] for word in _words(text) if word in _SPLIT_BY_WORD}


def _words(text: str) -> list[str]:
    """Digits, punctuation and capitals part words, so `TinyStoriesV2-valid` holds `valid`, and `contest` no `test`."""
    return [word.lower() for word in _WORD.findall(text)]
