"""Documents from the files that corpora come in: text, JSON, CSV, Parquet, Arrow and TensorFlow Datasets.

Every file is read as a stream, so memory does not grow with its size. The bytes that come out decide a store's
fingerprints, and through them the identities of its runs.
"""

import contextlib
import csv
import enum
import io
import itertools
import json
import math
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from attnres_jax.base.errors import UserError, import_extra
from attnres_jax.data.sources.file_formats import Format, open_text

TEXT_PIECE_CHARACTERS = 2**18
# Some twenty times the longest novels. A record is held in memory whole, and so are its tokens.
MAX_RECORD_CHARACTERS = 2**26

_ROWS_AT_A_TIME = 256
_BYTES_AT_A_TIME = 2**20
_CSV_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 20
_MOST_FIELDS_SHOWN = 20


class Skipped(enum.StrEnum):
    """What stands in the place of a document that has nothing to learn from. Its value names it in the report."""

    NULL = "without text"
    BLANK = "blank"


class _Entry(NamedTuple):
    """What a file holds for one document."""

    place: str  # Such as `line 3`.
    value: Any  # It should be text.


def read_documents(
    path: Path, format: Format, field: str, piece_characters: int = TEXT_PIECE_CHARACTERS
) -> Generator[bytes | Skipped]:
    """Yields the documents of one file in UTF-8, and for each record that holds none the reason.

    Args:
        path: The file.
        format: Its format, which is text or one that has records.
        field: Which field of a record holds its text.
        piece_characters: A text file is one document, but is cut at the next line end after this many characters.

    Raises:
        UserError: The file cannot be read. The message says where in it the fault lies.
    """
    place = "its start"
    try:
        entries = _text_pieces(path, piece_characters) if format == Format.TEXT else _records(path, format, field)
        for place, value in entries:
            yield _document(value, field, f"{path}, {place}")
    except UserError:
        raise
    except UnicodeError:
        raise _invalid_text(f"{path}, after {place}") from None
    except Exception as error:  # Each decompressor and reader has errors of its own.
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise UserError(f"{path} cannot be read as {format} after {place}: {cause}") from None


def _document(value: Any, field: str, where: str) -> bytes | Skipped:
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas has NaN for a missing text.
        return Skipped.NULL
    if not isinstance(value, str | bytes):
        raise UserError(f"{where}: '{field}' should be text, got {value!a:.40}. Choose another field with --field.")
    try:
        document = (value.decode() if isinstance(value, bytes) else value).encode()
    except UnicodeError:
        raise _invalid_text(where) from None
    return document if document and not document.isspace() else Skipped.BLANK


def _text_pieces(path: Path, length: int) -> Iterator[_Entry]:
    first_line = 1
    with open_text(path) as file:
        piece = file.read(length)
        while True:
            begun = len(piece) - piece.rfind("\n") - 1
            if begun:
                piece += file.readline(length - begun)  # A line that is longer than a piece is cut too.
            _check_text(piece, path, first_line)
            yield _Entry(f"line {first_line}", piece)
            first_line += piece.count("\n")
            piece = file.read(length)
            if not piece:
                return


def _check_text(piece: str, path: Path, first_line: int) -> None:
    def where(position: int) -> str:
        return f"{path}, line {first_line + piece.count('\n', 0, position)}"

    if "\0" in piece:
        raise UserError(f"{where(piece.index('\0'))}: this is binary, or UTF-16 without a byte order mark.")
    try:
        piece.encode()
    except UnicodeEncodeError as error:
        raise _invalid_text(where(error.start)) from None


def _records(path: Path, format: Format, field: str) -> Iterator[_Entry]:
    if format in (Format.CSV, Format.TSV):
        entries = _csv_rows(path, format, field)
    elif format in (Format.PARQUET, Format.ARROW):
        entries = _column(path, format, field)
    elif format == Format.TFDS:
        entries = _fields(_tfds_examples(path), path, field)
    elif format == Format.JSON and not _is_json_lines(path):
        entries = _fields(_json_values(path), path, field)
    else:
        entries = _fields(_json_lines(path), path, field)
    for entry in entries:
        if isinstance(entry.value, str | bytes) and len(entry.value) > MAX_RECORD_CHARACTERS:
            raise _too_long(f"{path}, {entry.place}")
        yield entry


def _fields(records: Iterable[_Entry], path: Path, field: str) -> Iterator[_Entry]:
    """Takes each record's text. The first must have the field; later ones may lack it, as writers omit a null."""
    is_first = True
    for place, value in records:
        for record in _unwrapped(value, field):
            if isinstance(record, str) or record is None:
                yield _Entry(place, record)
                continue
            if not isinstance(record, dict):
                raise UserError(f"{path}, {place}: there is no field '{field}'. A record must be an object.")
            if is_first:
                _check_field(field, record, f"{path}, {place}")
                is_first = False
            yield _Entry(place, record.get(field))


def _unwrapped(value: Any, field: str) -> list[Any]:
    """Returns the records in an object like `{"version": 1, "data": [...]}`. Anything else is one record."""
    if not isinstance(value, dict) or field in value or len(value) > _MOST_FIELDS_SHOWN:
        return [value]
    inner = value.get("data")
    return inner if isinstance(inner, list) and inner and isinstance(inner[0], dict) else [value]


class _LimitedReader:
    """Hands a file's text to a parser, and stops it when a single record has taken too much."""

    def __init__(self, file: io.TextIOWrapper, path: Path) -> None:
        self._file = file
        self._path = path
        self._characters = 0
        self._records = 0

    def end_record(self) -> None:
        self._characters = 0
        self._records += 1

    def lines(self) -> Iterator[str]:
        while True:
            line = self._file.readline(MAX_RECORD_CHARACTERS + 1)
            if not line:
                return
            yield self._counted(line)

    def read(self, size: int) -> bytes:
        return self._counted(self._file.read(size)).encode()

    def _counted(self, text: str) -> str:
        self._characters += len(text)
        if self._characters > MAX_RECORD_CHARACTERS:
            raise _too_long(f"{self._path}, record {self._records + 1}")
        return text


def _is_json_lines(path: Path) -> bool:
    """Files named `.json` are often JSON Lines, as those of C4 are. Then their first line is a whole object."""
    with open_text(path) as file:
        start = file.read(_BYTES_AT_A_TIME).lstrip()
    if not start.startswith("{"):
        return not start
    first_line, line_end, _ = start.partition("\n")
    return not line_end or first_line.rstrip().endswith("}")


def _json_lines(path: Path) -> Iterator[_Entry]:
    with open_text(path) as file:
        limited = _LimitedReader(file, path)
        for number, line in enumerate(limited.lines(), 1):
            limited.end_record()
            if line.isspace():
                continue
            try:
                yield _Entry(f"line {number}", json.loads(line))
            except json.JSONDecodeError as error:
                raise UserError(f"{path}, line {number}: not valid JSON Lines ({error.msg}).") from None


def _json_values(path: Path) -> Iterator[_Entry]:
    """Yields the items of an array, or objects that each take several lines."""
    ijson = import_extra("ijson", "data")
    with open_text(path) as file:
        prefix = "item" if file.read(_BYTES_AT_A_TIME).lstrip().startswith("[") else ""
    with open_text(path) as file:
        limited = _LimitedReader(file, path)
        values = ijson.items(limited, prefix, multiple_values=not prefix, buf_size=_BYTES_AT_A_TIME)
        for number, value in enumerate(values, 1):
            limited.end_record()
            yield _Entry(f"record {number}", value)


def _csv_rows(path: Path, format: Format, field: str) -> Iterator[_Entry]:
    """The delimiter is the one that makes the field a column. A row of another length than the header is refused."""
    delimiters = "\t" if format == Format.TSV else _CSV_DELIMITERS
    tops = {delimiter: _rows_to_header(path, delimiter, field) for delimiter in delimiters}
    delimiter = max(delimiters, key=lambda one: (bool(_columns_named(field, tops[one][-1])), len(tops[one][-1])))
    *titles, header = tops[delimiter]
    if not header:
        return
    columns = _columns_named(field, header)
    if not columns:
        _check_field(field, header, str(path))
    if len(columns) > 1:
        raise UserError(f"{path} has {len(columns)} columns named '{field}'. Rename all but one.")
    if any(_filled(row) >= _filled(header) and not _is_excel_hint(row) for row in titles):
        raise UserError(
            f"{path}: '{field}' is not in the first row, but in row {len(titles) + 1}. If that is the header, delete "
            "the title rows above it. Otherwise choose a column of the first row with --field."
        )

    is_quoted = format == Format.CSV or not _has_stray_quotes(path)
    for line, row in itertools.islice(_parsed_rows(path, delimiter, is_quoted), len(titles) + 1, None):
        if len(row) != len(header):
            raise UserError(
                f"{path}, line {line}: the row has {len(row)} cells and the header {len(header)}. "
                f"A text that holds {delimiter!r} or a line end must stand in quotes."
            )
        yield _Entry(f"line {line}", row[columns[0]])


def _rows_to_header(path: Path, delimiter: str, field: str) -> list[list[str]]:
    """Returns the rows down to the first that names the field. If none does, only the fullest of the first rows."""
    top = []
    with contextlib.suppress(csv.Error), contextlib.closing(_parsed_rows(path, delimiter, is_quoted=True)) as rows:
        for _, row in itertools.islice(rows, _MOST_TITLE_ROWS + 1):
            top.append(row)
            if _columns_named(field, row):
                return top
        return [max(top, key=_filled, default=[])]
    return top[:1] or [["(a header that is not valid CSV)"]]


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _is_excel_hint(row: list[str]) -> bool:
    """Excel takes its delimiter from a first line such as `sep=;`."""
    return row[0].lower().startswith("sep=")


def _columns_named(field: str, header: list[str]) -> list[int]:
    """People type headers, so case and spaces count only where they tell columns apart."""
    exact = [index for index, name in enumerate(header) if name == field]
    return exact or [index for index, name in enumerate(header) if name.strip().lower() == field.strip().lower()]


def _has_stray_quotes(path: Path) -> bool:
    """Tells whether quotes are a part of a TSV file's text. pandas writes them as markup, and most scripts do not."""
    try:
        for _ in _parsed_rows(path, "\t", is_quoted=True):
            pass
    except csv.Error as error:
        return "expected after" in str(error)  # A quote that never ends is more likely a file that was cut short.
    return False


def _parsed_rows(path: Path, delimiter: str, is_quoted: bool) -> Generator[tuple[int, list[str]]]:
    """Yields each row that is not an empty line, with the number of its last line."""
    with open_text(path) as file:
        limited = _LimitedReader(file, path)
        reader = csv.reader(
            limited.lines(),
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
            strict=True,
        )
        while True:
            # The module's limit on a cell is shared by the whole process, and too low for a long document.
            usual_limit = csv.field_size_limit(MAX_RECORD_CHARACTERS)
            try:
                row = next(reader, None)
            finally:
                csv.field_size_limit(usual_limit)
            if row is None:
                return
            limited.end_record()
            if len(row) > 1 or "".join(row).strip():
                yield reader.line_num, row


def _column(path: Path, format: Format, field: str) -> Iterator[_Entry]:
    batches = _parquet_batches(path, field) if format == Format.PARQUET else _arrow_batches(path, field)
    values = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
    for number, value in enumerate(values, 1):
        yield _Entry(f"row {number}", value)


def _parquet_batches(path: Path, field: str) -> Iterator[Any]:
    parquet = import_extra("pyarrow.parquet", "data")
    # With these options a row group is read piece by piece. Some writers put a whole file into one.
    with path.open("rb") as stream, parquet.ParquetFile(stream, buffer_size=_BYTES_AT_A_TIME, pre_buffer=False) as file:
        _check_field(field, file.schema_arrow.names, str(path))
        for batch in file.iter_batches(_ROWS_AT_A_TIME, columns=[field], use_threads=False):
            yield batch.column(0)


def _arrow_batches(path: Path, field: str) -> Iterator[Any]:
    """Hugging Face datasets writes Arrow's stream format, and Feather is its file format."""
    ipc = import_extra("pyarrow.ipc", "data")
    with path.open("rb") as stream:
        if stream.peek(6).startswith(b"ARROW1"):
            reader = ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = ipc.open_stream(stream)
            batches = reader
        _check_field(field, reader.schema.names, str(path))
        for batch in batches:
            column = batch.column(field)
            column.validate(full=True)  # Arrow trusts a file's offsets, and damaged ones would crash the process.
            for start in range(0, len(column), _ROWS_AT_A_TIME):
                yield column.slice(start, _ROWS_AT_A_TIME)


def _tfds_examples(path: Path) -> Iterator[_Entry]:
    """Reads the shard itself. A dataset builder would look for the dataset on the network."""
    import grain  # It is slow to import, and the other formats do without it.

    tfds = import_extra("tensorflow_datasets", "tfds")
    features = tfds.features.FeatureConnector.from_config(str(path.parent))
    examples: Iterable[bytes]
    if ".array_record" in path.name:
        source = grain.sources.ArrayRecordDataSource([str(path)])
        examples = (source[index] for index in range(len(source)))
    else:
        examples = grain.experimental.TFRecordIterDataset(str(path))
    for number, example in enumerate(examples, 1):
        yield _Entry(f"record {number}", features.deserialize_example_np(example))


def _check_field(field: str, names: Iterable[str], where: str) -> None:
    if field not in names:
        shown = ", ".join(f"{name!r:.40}" for name in itertools.islice(names, _MOST_FIELDS_SHOWN))
        raise UserError(
            f"{where}: there is no field '{field}'. It has: {shown}. "
            "Choose one with --field, or leave the file out with --exclude."
        )


def _too_long(where: str) -> UserError:
    limit = f"{MAX_RECORD_CHARACTERS:,}"
    return UserError(f"{where}: the record is longer than the limit of {limit} characters. Cut it into documents.")


def _invalid_text(where: str) -> UserError:
    return UserError(f"{where}: the text is not valid UTF-8. Convert it, as with `iconv -f latin1 -t utf-8`.")
