"""Telling a dataset's data from what lies beside it: its README, its scripts, its pictures and its leftovers."""

import collections
import contextlib
from collections.abc import Callable, Iterable
from pathlib import PurePath

from attnres_jax.base.errors import UserError
from attnres_jax.data.sources import token_files
from attnres_jax.data.sources.documents import MissingFieldError, read_documents
from attnres_jax.data.sources.formats import RECORDS, Format, format_by_name, is_code, is_paperwork
from attnres_jax.data.sources.listing import SourceFile
from attnres_jax.data.sources.names import is_laid_out_by_split, split_named
from attnres_jax.data.sources.wording import some_of

# Text that lies in one folder with records is left out if it has less than this share of their bytes.
LEAST_SHARE_OF_TEXT = 0.05
# A JSON or CSV file up to this size may turn out to be a side table and not a shard.
_LARGEST_SIDE_TABLE = 2**24

_UNREADABLE = {
    Format.MEDIA: "not text",
    Format.ARCHIVE: "an archive, which must be unpacked first",
    Format.POINTER: "a Git LFS pointer, whose data `git lfs pull` fetches",
    Format.IRREGULAR: "a link to a folder or to nothing, a token store, or a pipe",
}
_PAPERWORK = "not a part of the data"


class Sorter:
    """Holds the files that are still to be read, and the reason for each that is left out."""

    def __init__(self, files: list[SourceFile]) -> None:
        self.files = files
        self.left_out: dict[SourceFile, str] = {}
        self.warnings: list[str] = []

    def leave_out(self, reason: str, is_meant: Callable[[SourceFile], bool]) -> None:
        """Moves the files for which `is_meant` holds to those that are left out."""
        self.left_out |= {file: reason for file in self.files if is_meant(file)}
        self.files = [file for file in self.files if file not in self.left_out]

    def having(self, *formats: Format) -> list[SourceFile]:
        """Returns the files that are still to be read and have one of these formats."""
        return [file for file in self.files if file.format in formats]

    def keep_the_data(self, field: str, wants_tokens: bool, keeps_paperwork: bool) -> None:
        """Leaves either token files or files of documents.

        Args:
            field: The field of a record that holds its text.
            wants_tokens: Whether the user's options say that the sources are token files.
            keeps_paperwork: Whether a README counts as a document where all is plain text without named splits.

        Raises:
            UserError: Nothing is left, or it is not clear which files are meant.
        """
        listed = self.files
        for format, reason in _UNREADABLE.items():
            self.leave_out(reason, set(self.having(format)).__contains__)
        if wants_tokens or self._holds_tokens():
            self._keep_tokens()
        else:
            is_plain = all(file.format in (Format.TEXT, Format.IRREGULAR) for file in listed)
            self._keep_documents(field, keeps_paperwork and is_plain)
        self._check_what_is_left()

    def _holds_tokens(self) -> bool:
        tokens = self.having(Format.TOKENS)
        documents = [file for file in self.having(Format.TEXT, *RECORDS) if not _is_accessory(file)]
        if not tokens:
            return False
        if not documents:
            return not _is_source_tree(self.files) or any(split_named(file.name) for file in tokens)
        named = [file for file in tokens if split_named(file.name) and not token_files.holds_other_data(file.path)]
        if named and all(file.format == Format.TEXT or file.size < named[0].size / 100 for file in documents):
            return True  # As in nanoGPT and llm.c, which keep the text and some notes beside its tokens.
        rivals = named or [file for file in tokens if token_files.has_header(file.path)]
        if rivals:
            raise UserError(
                f"There are both token files ({some_of(rivals)}) and documents ({some_of(documents)}). "
                "Leave one kind out with --exclude."
            )
        return False

    def _keep_tokens(self) -> None:
        # Token files go by many suffixes, so any file that may be one is taken if it was given by hand.
        formats = (Format.TOKENS,) if self.having(Format.TOKENS) else (Format.BINARY,)

        def may_hold_tokens(file: SourceFile) -> bool:
            is_unknown = file.origin is None and format_by_name(file.name) is None and not is_paperwork(file.name)
            return file.format in formats or is_unknown

        self.leave_out("not a token file", lambda file: not may_hold_tokens(file))
        self.leave_out("an array of something other than tokens", lambda file: token_files.holds_other_data(file.path))
        self.files = [file._replace(format=Format.TOKENS) for file in self.files]

    def _keep_documents(self, field: str, keeps_paperwork: bool) -> None:
        reason = "binary; for token files give --dtype"
        self.leave_out(reason, lambda file: file.format in (Format.TOKENS, Format.BINARY))
        # `map` and `filter` of Hugging Face datasets leave these behind, with the same rows again.
        self.leave_out("a cache of `datasets`", lambda file: bool(file.origin) and file.name.match("cache-*.arrow"))

        if _is_source_tree(self.files) and not any(split_named(file.name) for file in self.having(*RECORDS)):
            # Programs are the corpus, and their settings and notes belong to them.
            tables = set(self._side_tables(field, UserError))
            self.files = [file._replace(format=Format.TEXT) if file in tables else file for file in self.files]
            return

        data = [file for file in self.files if not is_paperwork(file.name)]
        is_whole_folder = keeps_paperwork and not is_laid_out_by_split([file.name for file in data])
        if data and not is_whole_folder:
            self.leave_out(_PAPERWORK, lambda file: is_paperwork(file.name))

        tables = set(self._side_tables(field, MissingFieldError))
        rest = [file for file in self.files if file not in tables and not is_code(file.name)]
        # Otherwise they are the corpus, and reading them tells the user of --field.
        if any(file.format in RECORDS for file in rest) or _size(tables) < _size(rest):
            self.leave_out(f"has no field '{field}'", tables.__contains__)
        self._leave_out_text_beside_records()

    def _side_tables(self, field: str, sign: type[UserError]) -> list[SourceFile]:
        """Returns the small JSON and CSV files on whose first record the reader raises the error `sign`."""
        tables = []
        for file in self.having(Format.JSON, Format.CSV, Format.TSV):
            if file.size > _LARGEST_SIDE_TABLE or split_named(PurePath(file.name.name)):
                continue
            try:
                with contextlib.closing(read_documents(file.path, file.format, field)) as documents:
                    next(documents, None)
            except UserError as error:
                if isinstance(error, sign):
                    tables.append(file)
        return tables

    def _leave_out_text_beside_records(self) -> None:
        if not self.having(*RECORDS):
            return
        self.leave_out(_PAPERWORK, lambda file: is_code(file.name))
        record_bytes: collections.Counter[str | None] = collections.Counter()
        text_bytes: collections.Counter[str | None] = collections.Counter()
        for file in self.files:
            (text_bytes if file.format == Format.TEXT else record_bytes)[file.origin] += file.size

        def is_a_note(file: SourceFile) -> bool:
            is_little = text_bytes[file.origin] < LEAST_SHARE_OF_TEXT * record_bytes[file.origin]
            return file.format == Format.TEXT and file.origin is not None and is_little

        self.leave_out("a little text beside the records; give it as a source to read it", is_a_note)
        mixed = [file for file in self.having(Format.TEXT) if file.origin and record_bytes[file.origin]]
        if mixed:
            self.warnings.append(f"Text beside the records is read too: {some_of(mixed)}. --exclude leaves it out.")

    def _check_what_is_left(self) -> None:
        missing = [file for file in self.left_out if file.format in (Format.POINTER, Format.ARCHIVE)]
        missing = [file for file in missing if self.left_out[file] == _UNREADABLE[file.format]]
        only_paperwork = all(is_paperwork(file.name) for file in self.files)
        only_accessories = all(_is_accessory(file) for file in self.files)
        if not self.files or (self.left_out and only_paperwork) or (missing and only_accessories):
            reasons = "".join(f" {line}" for line in describe_left_out(self.left_out))
            raise UserError(f"The corpus is empty: it has no file of data to read.{reasons}")
        if missing:
            self.warnings.append(f"The corpus may lack data, since this cannot be read as it is: {some_of(missing)}.")


def describe_left_out(left_out: dict[SourceFile, str]) -> list[str]:
    """Returns one sentence for each reason for which files are left out."""
    by_reason = collections.defaultdict(list)
    for file, reason in left_out.items():
        by_reason[reason].append(file)
    return [f"Left out ({reason}): {some_of(files)}." for reason, files in by_reason.items()]


def _is_accessory(file: SourceFile) -> bool:
    return is_code(file.name) or is_paperwork(file.name)


def _is_source_tree(files: list[SourceFile]) -> bool:
    """Tells whether programs make up most of the bytes, and there are no shards that they merely came with."""
    if any(file.format in (Format.JSON_LINES, Format.PARQUET, Format.ARROW, Format.TFDS) for file in files):
        return False
    return 2 * _size(file for file in files if is_code(file.name)) > _size(files)


def _size(files: Iterable[SourceFile]) -> int:
    return sum(file.size for file in files)
