"""Documents from the files that corpora come in: text, JSON Lines, Parquet, and the shards of TensorFlow Datasets.

Every file is read as a stream, so memory does not grow with its size. The bytes that come out decide a store's
fingerprints, and through them the identities of its runs.
"""

import contextlib
import io
import itertools
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import fsspec

from attnres_jax.base.errors import UserError, import_extra

TFDS_PREFIX = "tfds:"
TFDS_MARKER = "dataset_info.json"
TEXT_PIECE_CHARACTERS = 2**18

# fsspec could infer these, but it does not know `.zstd`, and of a `.zip` it would silently read only the first file.
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
_ZSTD_MODULE = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_PARQUET_ROWS_AT_A_TIME = 1024


class _Entry(NamedTuple):
    """What a file holds for one document."""

    place: str  # Such as `line 3`.
    value: Any  # It should be text.


def list_files(sources: Sequence[str]) -> list[Path]:
    """Returns the files to read, in order and each once.

    Args:
        sources: Files, folders, and names such as `tfds:c4/en`. A folder stands for the files under it that are not
            hidden, and a TFDS dataset for the shards of its train split.
    """
    files = []
    for source in sources:
        files += [file.absolute() for file in _files_of(source)]
    return list(dict.fromkeys(files))


def read_documents(path: Path, field: str) -> Iterator[bytes]:
    """Yields the documents of one file in UTF-8, without the blank ones.

    Args:
        path: The file. Its suffixes tell its format and its compression.
        field: Which field of a record holds its text, in the formats that have records.

    Raises:
        UserError: The file cannot be read. The message says where in it the fault lies.
    """
    place = "its start"
    try:
        for place, value in _entries(path, field):
            if not isinstance(value, str | bytes):
                raise UserError(f"{path}, {place}: '{field}' should be text, got {str(value)[:40]}.")
            text = value.decode() if isinstance(value, bytes) else value
            document = text.encode()
            if document and not document.isspace():
                yield document
    except UserError:
        raise
    except UnicodeError:
        raise _invalid_text(path, place) from None
    except Exception as error:  # Each decompressor and reader has errors of its own.
        raise UserError(f"{path} cannot be read after {place}: {error}") from None


def _files_of(source: str) -> list[Path]:
    path = _tfds_folder(source.removeprefix(TFDS_PREFIX)) if source.startswith(TFDS_PREFIX) else Path(source)
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if path.is_file():
        return [path]
    is_tfds = (path / TFDS_MARKER).exists() and (path / "features.json").exists()
    files = _tfds_train_shards(path) if is_tfds else _visible_files(path)
    if not files:
        raise UserError(f"{path} holds no files to read.")
    return files


def _visible_files(folder: Path) -> list[Path]:
    def is_hidden(file: Path) -> bool:
        return any(part.startswith(".") for part in file.relative_to(folder).parts)

    return sorted(file for file in folder.rglob("*") if file.is_file() and not is_hidden(file))


def _tfds_folder(name: str) -> Path:
    """Returns the folder of the newest prepared version of a dataset such as `c4/en`."""
    root = Path(os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")).expanduser()
    folders = [marker.parent for marker in (root / name).glob(f"[0-9]*.*/{TFDS_MARKER}")]
    if not folders:
        raise UserError(f"{root} holds no prepared '{name}'. Run `tfds build {name}`, or set TFDS_DATA_DIR.")

    def version(folder: Path) -> list[int]:
        return [int(part) for part in folder.name.split(".") if part.isdigit()]

    return max(folders, key=version)


def _tfds_train_shards(folder: Path) -> list[Path]:
    shards = sorted(folder.glob("*-train.*-of-*"))
    if shards:
        expected = int(shards[0].name.rpartition("-of-")[2])
        if len(shards) != expected:
            raise UserError(f"{folder} has only {len(shards)} of the shards of its train split.")
    return shards


def _entries(path: Path, field: str) -> Iterator[_Entry]:
    # A shard's suffix carries its number, as in `.tfrecord-00000-of-01024`.
    suffixes = {suffix.lower().partition("-")[0] for suffix in path.suffixes}
    if suffixes & {".jsonl", ".json", ".ndjson"}:
        return _json_lines(path, field)
    if ".parquet" in suffixes:
        return _parquet_rows(path, field)
    if suffixes & {".array_record", ".tfrecord"}:
        return _tfds_examples(path, field)
    return _text_pieces(path)


@contextlib.contextmanager
def _open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """Opens a file of UTF-8, or of UTF-16 with a byte order mark. Every kind of line end is read as a line feed."""
    compression = _COMPRESSIONS.get(path.suffix.lower())
    if compression == "zstd":
        import_extra(_ZSTD_MODULE, "data")  # Without it, fsspec would not say what to install.
    # `fsspec.open` would take the path for a URL, and misread a name that holds `::`.
    with fsspec.core.OpenFile(fsspec.filesystem("file"), str(path), compression=compression) as stream:
        # Given exactly three bytes, `detect_encoding` goes by the mark alone. Given two or four, it would guess from
        # zero bytes, and take a file of tokens for UTF-16.
        start = stream.peek(3)[:3].ljust(3)
        # Bad bytes pass as surrogates here. They are refused once their line is known.
        yield io.TextIOWrapper(stream, json.detect_encoding(start), errors="surrogateescape")


def _numbered_lines(path: Path, longest: int = -1) -> Iterator[tuple[int, str]]:
    """Yields each line with its number. A line of more than `longest` characters comes in several parts."""
    number = 1
    with _open_text(path) as file:
        while True:
            line = file.readline(longest)
            if not line:
                return
            yield number, line
            if line.endswith("\n"):
                number += 1


def _text_pieces(path: Path) -> Iterator[_Entry]:
    """A text file is one document. A long one is cut at line ends, so that memory stays flat."""
    piece = []
    size = 0
    for number, line in _numbered_lines(path, TEXT_PIECE_CHARACTERS):
        if "\0" in line:
            raise UserError(f"{path}, line {number}: this is not text. For a file of tokens, give --dtype.")
        try:
            line.encode()
        except UnicodeEncodeError:
            raise _invalid_text(path, f"line {number}") from None
        piece.append(line)
        size += len(line)
        if size >= TEXT_PIECE_CHARACTERS:
            yield _Entry(f"line {number}", "".join(piece))
            piece = []
            size = 0
    yield _Entry("its end", "".join(piece))


def _json_lines(path: Path, field: str) -> Iterator[_Entry]:
    for number, line in _numbered_lines(path):
        if not line.strip():
            continue
        place = f"line {number}"
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, {place}: not valid JSON Lines ({error.msg}).") from None
        yield _entry_of(record, field, path, place)


def _parquet_rows(path: Path, field: str) -> Iterator[_Entry]:
    file = import_extra("pyarrow.parquet", "data").ParquetFile(path)
    _check_field(field, file.schema_arrow.names, str(path))
    batches = file.iter_batches(_PARQUET_ROWS_AT_A_TIME, columns=[field])
    values = itertools.chain.from_iterable(batch.column(0).to_pylist() for batch in batches)
    for number, value in enumerate(values, 1):
        yield _Entry(f"row {number}", value)


def _tfds_examples(path: Path, field: str) -> Iterator[_Entry]:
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
        yield _entry_of(features.deserialize_example_np(example), field, path, f"record {number}")


def _entry_of(record: Any, field: str, path: Path, place: str) -> _Entry:
    if not isinstance(record, dict):
        raise UserError(f"{path}, {place}: there is no field '{field}'.")
    _check_field(field, record, f"{path}, {place}")
    return _Entry(place, record[field])


def _check_field(field: str, names: Iterable[str], where: str) -> None:
    if field not in names:
        raise UserError(f"{where}: there is no field '{field}'. It has: {', '.join(names)}. Choose one with --field.")


def _invalid_text(path: Path, place: str) -> UserError:
    return UserError(f"{path}, {place}: the text is not valid UTF-8.")
