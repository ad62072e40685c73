"""Choosing the files of a corpus, and the split that each one serves.

The rule: all files are data, apart from a dataset's metadata and what is not readable. A folder's data is of one
kind (tokens, records or text), and either all of its files name a split or none does. Whatever that does not settle is
refused, with the flag that settles it.
"""

import collections
import dataclasses
import fnmatch
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath
from typing import Literal

from attnres_jax.base.errors import UserError
from attnres_jax.data.sources import token_files
from attnres_jax.data.sources.file_formats import (
    COMPRESSIONS,
    RECORDS,
    Format,
    SourceFile,
    first_bytes,
    format_by_name,
    is_code,
    is_metadata,
    list_files,
    some_of,
)
from attnres_jax.records.store import Split

type SplitName = Literal["train", "validation", "test", "several"]
type _Named = dict[SourceFile, SplitName | None]
type _Reasons = dict[SourceFile, str]

_HELD_OUT = ("validation", "test")
_SPLIT_BY_WORD: dict[str, SplitName] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "devtest", "eval", "heldout", "holdout"), "test"),
}
# Digits, punctuation and capitals part words, so `TinyStoriesV2-valid` holds `valid`, and `contest` no `test`.
_WORD = re.compile(r"[A-Z]+(?![^\W\d_A-Z])|[^\W\d_][^\W\d_A-Z]*")
_TFDS_SHARD = re.compile(r"-(\w+)\.[a-z_]+-\d+-of-\d+$")
_SHARD_NUMBER = re.compile(r"\d+-of-(\d{1,9})")
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\{\s*"[^"\n]*"\s*:.*\}\s*\n\{')

_METADATA = "not a part of the data"
_UNFETCHED = {
    Format.ARCHIVE: "an archive, which must be unpacked first",
    Format.POINTER: "a Git LFS pointer, whose data `git lfs pull` fetches",
}
_UNREADABLE = {
    Format.MEDIA: "not text",
    Format.IRREGULAR: "a link to a folder or to nothing, a token store, or a pipe",
    **_UNFETCHED,
}


@dataclasses.dataclass(frozen=True)
class SourceOptions:
    """What a user says about the sources, besides naming them. The patterns are those of `attnres prepare`."""

    train: Sequence[str] = ()
    validation: Sequence[str] = ()
    exclude: Sequence[str] = ()
    wants_tokens: bool = False
    """Whether the options say that the sources are token files."""


@dataclasses.dataclass(frozen=True)
class CorpusFiles:
    """What `select` has decided for each file."""

    splits: dict[SourceFile, Split]
    """The files to read, in order, with the split that each serves."""

    left_out: _Reasons
    """The other files, each with the reason."""

    warnings: list[str]

    def files(self, split: Split) -> list[SourceFile]:
        """Returns the files that serve a split. If validation has none, it is to be taken from the training files."""
        return [file for file, served in self.splits.items() if served == split]

    @property
    def holds_tokens(self) -> bool:
        return any(file.format == Format.TOKENS for file in self.splits)

    def check_has_training_data(self) -> None:
        if not self.files("train"):
            raise UserError(
                f"There is nothing to train on, only validation or test data: {some_of(self.files('validation'))}. "
                "Add the training files, or name those to train on with --train."
            )


def select(sources: Sequence[str], options: SourceOptions, store: Path | None = None) -> CorpusFiles:
    """Decides which files to read, and for which split.

    Args:
        sources: Files, folders, patterns, and names such as `tfds:c4/en`.
        options: What else the user has said.
        store: The folder that is being written, which is no part of any source.

    Raises:
        UserError: There is nothing to read, or the rule leaves it open. The message says which flag settles it.
    """
    listed = _list_with_flagged(sources, options, store)
    left_out = dict.fromkeys(_matching(listed, options.exclude, "--exclude"), "by --exclude")
    left_out |= _not_data([file for file in listed if file not in left_out], options.wants_tokens)
    files = [file for file in listed if file not in left_out]
    if not files:
        reasons = "".join(f" {line}" for line in describe_left_out(left_out))
        raise UserError(f"The corpus is empty: it has no file of data to read.{reasons}")
    if options.wants_tokens:
        files = [file._replace(format=Format.TOKENS) for file in files]
    _refuse_mixed_kinds(files)

    named = _named_splits(files, options)
    left_out |= {file: "another split" for file in files if file not in named}
    if "validation" in named.values():
        left_out |= {file: "test data" for file, split in named.items() if split == "test"}
    splits: dict[SourceFile, Split] = {
        file: "validation" if named[file] in _HELD_OUT else "train" for file in files if file not in left_out
    }

    _refuse_one_dataset_twice(splits)
    warnings = [*_check_shard_counts(splits, bool(options.exclude)), *_warnings(splits, named, left_out)]
    return CorpusFiles(splits, left_out, warnings)


def split_named(name: PurePath) -> SplitName | None:
    """Returns the split that a path names: by a folder such as `train`, else the file, else one like `train_data`.

    A name such as `train_test.csv` gives `several`. A program's own name, such as `train.py`, means no split.
    """
    *folders, file = name.parts
    shard = _TFDS_SHARD.search(file)  # Before its split stands the dataset's name, which may hold any word.
    own = [] if is_code(name) else [shard.group(1) if shard else file]
    # Spark names its folders `split=train`.
    plain_folders = [folder for folder in folders if len(_words(folder) - {"split"}) == 1]
    for part in [*plain_folders, *own, *folders]:
        splits = {_SPLIT_BY_WORD[word] for word in _words(part) if word in _SPLIT_BY_WORD}
        if splits:
            return splits.pop() if len(splits) == 1 else "several"
    return None


def describe_left_out(left_out: _Reasons) -> list[str]:
    """Returns one sentence for each reason."""
    by_reason = collections.defaultdict(list)
    for file, reason in left_out.items():
        by_reason[reason].append(file)
    return [f"Left out ({reason}): {some_of(files)}." for reason, files in by_reason.items()]


def _words(text: str) -> set[str]:
    return {word.lower() for word in _WORD.findall(text)}


def _list_with_flagged(sources: Sequence[str], options: SourceOptions, store: Path | None) -> list[SourceFile]:
    """A path that --train or --validation names need not be repeated among the sources."""
    files = list_files(sources, store)
    flagged = [*options.train, *options.validation]
    others = [path for path in flagged if os.path.exists(path) and not any(_matches(file, path) for file in files)]
    return list_files([*sources, *others], store) if others else files


def _matches(file: SourceFile, pattern: str) -> bool:
    """A pattern stands for a file or for a folder above it: by its name, its path below the source, or its path."""
    below = [str(path) for path in (file.name, *file.name.parents[:-1])]
    names = [*file.name.parts, *below]
    if any(name == pattern or fnmatch.fnmatchcase(name, os.path.normpath(pattern)) for name in names):
        return True
    wanted = os.path.abspath(os.path.expanduser(pattern))
    path = PurePath(os.path.abspath(file.path))
    is_a_path = os.sep in pattern or os.path.exists(wanted)
    return is_a_path and (path.is_relative_to(wanted) or fnmatch.fnmatchcase(str(path), wanted))


def _matching(files: list[SourceFile], patterns: Sequence[str], flag: str) -> list[SourceFile]:
    matched = []
    for pattern in patterns:
        found = [file for file in files if _matches(file, pattern)]
        if not found:
            raise UserError(f"{flag} '{pattern}' matches none of the files to read: {some_of(files)}.")
        matched += found
    return matched


def _not_data(files: list[SourceFile], wants_tokens: bool) -> _Reasons:
    """Returns the files that are no data, each with the reason."""
    reasons = {}
    has_token_files = any(file.format == Format.TOKENS for file in files)
    for file in files:
        if file.format in _UNREADABLE:
            reasons[file] = _UNREADABLE[file.format]
        elif is_metadata(file.name) and (file.origin or len(files) > 1):
            reasons[file] = _METADATA
        elif wants_tokens and not _may_hold_tokens(file, has_token_files):
            reasons[file] = "not a token file, which --dtype and --vocab-size ask for"
        elif file.format == Format.BINARY and not wants_tokens:
            reasons[file] = "binary; for token files give --dtype"
        elif file.format == Format.TOKENS and token_files.holds_other_data(file.path):
            reasons[file] = "an array of something other than tokens"

    # Programs are text like any other, except beside a dataset, which they fetch or load.
    others = [file for file in files if file not in reasons and not is_code(file.name)]
    names = {split_named(file.name) for file in others}
    is_laid_out_by_split = "train" in names and None not in names
    is_not_fetched = not others and any(file.format in _UNFETCHED for file in files)
    if is_laid_out_by_split or is_not_fetched or any(file.format != Format.TEXT for file in others):
        reasons |= {file: _METADATA for file in files if file not in reasons and is_code(file.name)}
    return reasons


def _may_hold_tokens(file: SourceFile, has_token_files: bool) -> bool:
    """Token files go by many suffixes, so one that is not known will do for a file that is given by hand."""
    if file.origin is None and format_by_name(file.name) is None:
        return True
    return file.format == (Format.TOKENS if has_token_files else Format.BINARY)


def _by_origin(files: Iterable[SourceFile]) -> list[list[SourceFile]]:
    """Groups the files that were found, and not given by hand, by their folder or pattern."""
    groups = collections.defaultdict(list)
    for file in files:
        if file.origin is not None:
            groups[file.origin].append(file)
    return list(groups.values())


def _refuse_mixed_kinds(files: list[SourceFile]) -> None:
    tokens = [file for file in files if file.format == Format.TOKENS]
    documents = [file for file in files if file.format != Format.TOKENS]
    if tokens and documents:
        raise UserError(
            f"There are both token files ({some_of(tokens)}) and documents ({some_of(documents)}). "
            "Leave one kind out with --exclude."
        )
    for group in _by_origin(documents):
        records = [file for file in group if file.format in RECORDS]
        texts = [file for file in group if file.format == Format.TEXT]
        if records and texts:
            raise UserError(
                f"There are both records ({some_of(records)}) and plain text ({some_of(texts)}). "
                "Leave one kind out with --exclude, or give each kind as a source of its own."
            )


def _named_splits(files: list[SourceFile], options: SourceOptions) -> _Named:
    """Returns the split of each file by the flags, or else by its name. --validation wins over --train."""
    flagged: _Named = dict.fromkeys(_matching(files, options.train, "--train"), "train")
    flagged |= dict.fromkeys(_matching(files, options.validation, "--validation"), "validation")
    named = {file: split_named(file.name) for file in files if file not in flagged}
    if None in named.values():  # In a tree of programs, a folder `test` holds more of them.
        named |= dict.fromkeys(file for file in named if is_code(file.name))
    # Every shard of a TFDS dataset names its split, which may be one like `unsupervised`.
    named = {file: split for file, split in named.items() if split or file.format != Format.TFDS or not file.origin}

    remedy = "Say what they are with --train or --validation, or leave them out with --exclude."
    several = [file for file, split in named.items() if split == "several"]
    if several:
        raise UserError(f"These files name more than one split: {some_of(several)}. {remedy}")
    for group in _by_origin(named):
        with_split = [file for file in group if named[file]]
        without = [file for file in group if not named[file]]
        if with_split and without:
            raise UserError(
                f"Some files name a split ({some_of(with_split)}) and others do not ({some_of(without)}). {remedy}"
            )

    is_pair_by_hand = len(files) == 2 and all(file.format == Format.TOKENS and not file.origin for file in files)
    return _in_order_given(named) if is_pair_by_hand and not flagged else named | flagged


def _in_order_given(named: _Named) -> _Named:
    """Of two token files the first is for training and the second for validation, unless their names say otherwise."""
    first, second = named
    if named[first] is None and named[second] is None:
        return {first: "train", second: "validation"}
    if "train" not in named.values():
        return named
    return {file: split or "validation" for file, split in named.items()}


def _refuse_one_dataset_twice(files: Iterable[SourceFile]) -> None:
    """A folder may hold its data both packed and unpacked, or in two formats. Reading both would repeat it."""
    seen: dict[PurePath, SourceFile] = {}
    for file in files:
        is_packed = file.path.suffix.lower() in COMPRESSIONS
        bare = file.path.with_suffix("") if is_packed else file.path
        if file.format in RECORDS and bare.suffix[1:].isalpha():
            bare = bare.with_suffix("")
        twin = seen.setdefault(bare, file)
        if twin != file and file.origin is not None:
            raise UserError(f"These look like the same data twice: {some_of([twin, file])}. Drop one with --exclude.")


def _check_shard_counts(files: Iterable[SourceFile], has_excluded: bool) -> list[str]:
    """Returns warnings, as people often fetch only some shards. TFDS writes all or none, so there a gap is damage."""
    shards = collections.defaultdict(list)
    for file in files:
        number = _SHARD_NUMBER.search(file.path.name)
        if number and file.origin is not None:
            series = file.path.with_name(file.path.name[: number.start()] + "*")
            shards[series, int(number.group(1))].append(file)
    warnings = []
    for (series, expected), found in shards.items():
        if len(found) < expected:
            finding = f"{series} has only {len(found):,} of the shards, and their names count {expected:,}."
            if found[0].format == Format.TFDS and not has_excluded:
                raise UserError(f"{finding} Build the dataset again, or give the shards by hand.")
            warnings.append(finding)
    return warnings


def _warnings(splits: dict[SourceFile, Split], named: _Named, left_out: _Reasons) -> list[str]:
    files_by_warning = {
        "The corpus may lack data, since this cannot be read as it is": [
            file for file, reason in left_out.items() if reason in _UNFETCHED.values()
        ],
        "As asked, this is trained on though it is named as held-out data": [
            file for file in splits if named[file] == "train" and split_named(file.name) in _HELD_OUT
        ],
        "There is no validation data, so the test data serves for validation, and its loss is no test score": [
            file for file in splits if named[file] == "test"
        ],
        "This looks like JSON Lines, but without the suffix .jsonl it is read as text with its markup": [
            file for file in splits if file.format == Format.TEXT and _JSON_START.match(first_bytes(file.path))
        ],
    }
    return [f"{warning}: {some_of(files)}." for warning, files in files_by_warning.items() if files]
