"""Choosing the files of a corpus, and the split that each one serves.

Splits come from names and never from the order of files, with one exception: two token files that are given by hand.
"""

import collections
import dataclasses
import fnmatch
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePath

from attnres_jax.base.errors import UserError
from attnres_jax.data.sources.formats import COMPRESSIONS, RECORDS, Format, first_bytes, is_code
from attnres_jax.data.sources.listing import SourceFile, list_files
from attnres_jax.data.sources.names import HELD_OUT, SplitName, is_laid_out_by_split, split_named
from attnres_jax.data.sources.sorting import Sorter
from attnres_jax.data.sources.wording import some_of
from attnres_jax.records.store import Split

_SHARD_NUMBER = re.compile(r"\d+-of-(\d{1,9})")
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\{\s*"[^"\n]*"\s*:.*\}\s*\n\{')

type _Named = dict[SourceFile, SplitName | None]


@dataclasses.dataclass(frozen=True)
class Choices:
    """What a user says about the sources, besides naming them. The patterns are those of `attnres prepare`."""

    field: str = "text"
    train: Sequence[str] = ()
    validation: Sequence[str] = ()
    exclude: Sequence[str] = ()
    wants_tokens: bool = False
    """Whether the options say that the sources are token files."""

    takes_plain_text_whole: bool = False
    """Whether plain text that is not laid out by split is read whole, with its README and whatever it is called.
    `data.corpus` has always done so, and the identities of its runs rest on that."""


@dataclasses.dataclass(frozen=True)
class Selection:
    """The files of a corpus."""

    splits: dict[SourceFile, Split]
    """The files to read, in order, with the split that each serves."""

    left_out: dict[SourceFile, str]
    """The other files, each with the reason."""

    warnings: list[str]

    def files(self, split: Split) -> list[SourceFile]:
        """Returns the files that serve a split. If validation has none, it is to be taken from the training files."""
        return [file for file, served in self.splits.items() if served == split]

    @property
    def holds_tokens(self) -> bool:
        """Whether the files hold tokens and not documents."""
        return any(file.format == Format.TOKENS for file in self.splits)

    def check_has_training_data(self) -> None:
        """Raises a `UserError` if all the files are held out."""
        if not self.files("train"):
            raise UserError(
                f"There is nothing to train on, only validation or test data: {some_of(self.files('validation'))}. "
                "Add the training files, or name those to train on with --train."
            )


def select(sources: Sequence[str], choices: Choices, store: Path | None = None) -> Selection:
    """Decides which files to read, and for which split.

    Args:
        sources: Files, folders, patterns, and names such as `tfds:c4/en`.
        choices: What else the user has said.
        store: The folder that is being written, which is no part of any source.

    Raises:
        UserError: There is nothing to read, or the names leave it open. The message says which flag settles it.
    """
    sorter = Sorter(_list_with_flagged(sources, choices, store))
    sorter.leave_out("by --exclude", _matching(sorter.files, choices.exclude, "--exclude").__contains__)
    sorter.keep_the_data(choices.field, choices.wants_tokens, choices.takes_plain_text_whole)

    flagged = _flagged_splits(sorter, choices)
    named = _named_splits(sorter, flagged, choices)
    _refuse_ambiguous_names(named)
    if _is_pair_by_hand(sorter.files) and not flagged:
        named = _in_order_given(named)
    splits = _settle(sorter, named | flagged)

    _refuse_one_dataset_twice(sorter.files)
    _check_shard_counts(sorter)
    _warn_of_records_as_text(sorter)
    return Selection(splits, sorter.left_out, sorter.warnings)


def _list_with_flagged(sources: Sequence[str], choices: Choices, store: Path | None) -> list[SourceFile]:
    """A path that --train or --validation names need not be repeated among the sources."""
    files = list_files(sources, store)
    flagged = [*choices.train, *choices.validation]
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


def _matching(files: list[SourceFile], patterns: Sequence[str], flag: str) -> set[SourceFile]:
    matched = set()
    for pattern in patterns:
        found = {file for file in files if _matches(file, pattern)}
        if not found:
            raise UserError(f"{flag} '{pattern}' matches none of the files to read: {some_of(files)}.")
        matched |= found
    return matched


def _flagged_splits(sorter: Sorter, choices: Choices) -> _Named:
    """Returns the splits that flags give. --validation wins, so that `--train '*'` can stand for all the rest."""
    validation = _matching(sorter.files, choices.validation, "--validation")
    train = _matching(sorter.files, choices.train, "--train") - validation
    overruled = [file for file in sorter.files if file in train and split_named(file.name) in HELD_OUT]
    if overruled:
        sorter.warnings.append(f"By --train, files named as held-out data are trained on: {some_of(overruled)}.")
    return {**dict.fromkeys(train, "train"), **dict.fromkeys(validation, "validation")}


def _named_splits(sorter: Sorter, flagged: _Named, choices: Choices) -> _Named:
    """Returns the split that each file's name gives, for the files that no flag has placed."""
    named = {file: split_named(file.name) for file in sorter.files if file not in flagged}
    texts = [file for file in named if file.format == Format.TEXT]
    given = {named[file] for file in texts}
    is_all_text = len(texts) == len(named)
    if is_all_text and choices.takes_plain_text_whole and len(given) == 1:
        names_count = False
    else:
        names_count = is_laid_out_by_split([file.name for file in texts])

    if not names_count:
        doubtful = [file for file in texts if named[file] in HELD_OUT and not is_code(file.name)]
        if doubtful:
            sorter.warnings.append(
                f"Despite its name, this is read as ordinary text and may be trained on: {some_of(doubtful)}. "
                "`attnres prepare` holds files out with --validation or --exclude."
            )
        named |= dict.fromkeys(texts)
    elif given & {*HELD_OUT}:
        sorter.leave_out("not a part of the data", lambda file: is_code(file.name) and named.get(file, "") is None)
    sorter.leave_out("another split", lambda file: file.format == Format.TFDS and _is_other_split(file, named))
    return {file: split for file, split in named.items() if file not in sorter.left_out}


def _is_other_split(shard: SourceFile, named: _Named) -> bool:
    """Every shard of a TFDS dataset names its split, which may be one like `unsupervised`."""
    return shard.origin is not None and shard in named and named[shard] is None


def _refuse_ambiguous_names(named: _Named) -> None:
    remedy = "Say what they are with --train or --validation, or leave them out with --exclude."
    several = [file for file, split in named.items() if split == "several"]
    if several:
        raise UserError(f"These files name more than one split: {some_of(several)}. {remedy}")
    # Beside `train.jsonl`, a file `extra.jsonl` may be more of it, a copy of it, or held-out data.
    with_training_data = {file.origin for file, split in named.items() if split == "train"} - {None}
    unnamed = [file for file, split in named.items() if split is None and file.origin in with_training_data]
    if unnamed:
        raise UserError(f"These files name no split, though others beside them do: {some_of(unnamed)}. {remedy}")


def _is_pair_by_hand(files: list[SourceFile]) -> bool:
    return len(files) == 2 and all(file.format == Format.TOKENS and file.origin is None for file in files)


def _in_order_given(named: _Named) -> _Named:
    """Of two token files the first is for training and the second for validation, unless their names say otherwise."""
    first, second = named
    if named[first] is None and named[second] is None:
        return {first: "train", second: "validation"}
    if "train" not in named.values():
        return named
    return {file: split or "validation" for file, split in named.items()}


def _settle(sorter: Sorter, named: _Named) -> dict[SourceFile, Split]:
    """Test data is never trained on, and serves for validation only where there is no other."""
    if "validation" in named.values():
        sorter.leave_out("test data", lambda file: named[file] == "test")
    tests = [file for file in sorter.files if named[file] == "test"]
    if tests:
        sorter.warnings.append(
            f"There is no validation data, so the test data serves for validation: {some_of(tests)}. "
            "A loss that guided any choice is no longer a test score."
        )
    return {file: "validation" if named[file] in HELD_OUT else "train" for file in sorter.files}


def _refuse_one_dataset_twice(files: list[SourceFile]) -> None:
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


def _check_shard_counts(sorter: Sorter) -> None:
    """People often fetch only some shards of a large dataset. TFDS writes all or none, so there a gap is damage."""
    shards = collections.defaultdict(list)
    for file in sorter.files:
        number = _SHARD_NUMBER.search(file.path.name)
        if number and file.origin is not None:
            series = file.path.with_name(file.path.name[: number.start()] + "*")
            shards[series, int(number.group(1))].append(file)
    for (series, expected), files in shards.items():
        if len(files) < expected:
            finding = f"{series} has only {len(files):,} of the shards, and their names count {expected:,}."
            if files[0].format == Format.TFDS and "by --exclude" not in sorter.left_out.values():
                raise UserError(f"{finding} Build the dataset again, or give the shards by hand.")
            sorter.warnings.append(finding)


def _warn_of_records_as_text(sorter: Sorter) -> None:
    misnamed = [file for file in sorter.having(Format.TEXT) if _JSON_START.match(first_bytes(file.path))]
    if misnamed:
        sorter.warnings.append(
            f"This looks like JSON Lines, but is read as text with its markup: {some_of(misnamed)}. "
            "The suffix .jsonl would have it read by its field."
        )
