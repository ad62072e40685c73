"""Documents from the files that corpora come in, read as streams."""

import bz2
import gzip
import io
import itertools
import json
import lzma
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from attnres_jax.base.errors import UserError, import_extra

TFDS_PREFIX = "tfds:"
TFDS_MARKER = "dataset_info.json"
TEXT_PIECE_BYTES = 2**18

# Where a record stands (`line 3`), and its value.
type Records = Iterator[tuple[str, Any]]


def list_files(sources: Sequence[str]) -> list[Path]:
    """Folders are searched; of a TFDS dataset, the shards of its train split count."""
    files: list[Path] = []
    for source in sources:
        path = _tfds_folder(source.removeprefix(TFDS_PREFIX)) if source.startswith(TFDS_PREFIX) else Path(source)
        if not path.exists():
            raise UserError(f"{path} does not exist.")
        if (path / TFDS_MARKER).exists() and (path / "features.json").exists():
            found = sorted(path.glob("*-train.*-of-*"))
            if found and len(found) != int(found[0].name.rpartition("-of-")[2]):
                raise UserError(f"{path} has only {len(found)} of the shards of its train split.")
        else:
            inside = (file for file in path.rglob("*") if file.is_file())
            visible = (
                file for file in inside if not any(part.startswith(".") for part in file.relative_to(path).parts)
            )
            found = [path] if path.is_file() else sorted(visible)
        if not found:
            raise UserError(f"{path} holds no files to read.")
        files += [file.absolute() for file in found]
    return list(dict.fromkeys(files))


def read_documents(path: Path, field: str) -> Iterator[bytes]:
    """UTF-8 documents. Blank ones are left out."""
    place = "its start"
    try:
        for place, text in _reader(path)(path, field):
            if not isinstance(text, str | bytes):
                raise UserError(f"{path}, {place}: '{field}' should be text, got {str(text)[:40]}.")
            document = (text.decode() if isinstance(text, bytes) else text).encode()
            if document and not document.isspace():
                yield document
    except UserError:
        raise
    except UnicodeError:
        raise UserError(f"{path}, {place}: the text is not valid UTF-8.") from None
    except Exception as error:  # Each decompressor and reader has errors of its own.
        raise UserError(f"{path} cannot be read after {place}: {error}") from None


def _reader(path: Path) -> Callable[[Path, str], Records]:
    suffixes = {suffix.lower().partition("-")[0] for suffix in path.suffixes}
    if suffixes & {".jsonl", ".json", ".ndjson"}:
        return _json_lines
    if ".parquet" in suffixes:
        return _parquet
    return _tfds_shard if suffixes & {".array_record", ".tfrecord"} else _text


def _open(path: Path) -> IO[bytes]:
    suffix = path.suffix.lower()
    if suffix in (".zst", ".zstd"):
        return import_extra("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd", "data").open(path)
    openers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
    return openers.get(suffix, open)(path, "rb")


def _lines(path: Path, longest: int = -1) -> Iterator[tuple[int, str]]:
    with _open(path) as raw:
        is_utf16 = raw.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff")  # type: ignore[attr-defined]
        # Bad bytes pass here and fail on encoding, when their line is known.
        text = io.TextIOWrapper(raw, "utf-16" if is_utf16 else "utf-8-sig", errors="surrogateescape")
        number = 1
        while line := text.readline(longest):
            yield number, line
            number += line.endswith("\n")


def _text(path: Path, field: str) -> Records:
    """A file is one document. A long one is cut at line ends, so that memory stays flat."""
    piece: list[str] = []
    size = 0
    for number, line in _lines(path, TEXT_PIECE_BYTES):
        if "\0" in line:
            raise UserError(f"{path}, line {number}: this is not text. For a file of tokens, give --dtype.")
        if not line.isascii() and len(line.encode(errors="ignore").decode()) != len(line):
            raise UserError(f"{path}, line {number}: the text is not valid UTF-8.")
        piece.append(line)
        if (size := size + len(line)) >= TEXT_PIECE_BYTES:
            yield f"line {number}", "".join(piece)
            piece, size = [], 0
    yield "its end", "".join(piece)


def _json_lines(path: Path, field: str) -> Records:
    for number, line in _lines(path):
        if line.strip():
            try:
                record = json.loads(line)
            except json.JSONDecodeError as error:
                raise UserError(f"{path}, line {number}: not valid JSON Lines ({error.msg}).") from None
            yield f"line {number}", _field(record, field, f"{path}, line {number}")


def _parquet(path: Path, field: str) -> Records:
    file = import_extra("pyarrow.parquet", "data").ParquetFile(path)
    _field(dict.fromkeys(file.schema_arrow.names), field, str(path))
    batches = (batch.column(0).to_pylist() for batch in file.iter_batches(1024, columns=[field]))
    for number, text in enumerate(itertools.chain.from_iterable(batches), 1):
        yield f"row {number}", text


def _tfds_shard(path: Path, field: str) -> Records:
    """Reads the shard itself, with no dataset builder, which would look for the dataset on the network."""
    import grain

    features = import_extra("tensorflow_datasets", "tfds").features.FeatureConnector.from_config(str(path.parent))
    if ".array_record" in path.name:
        source = grain.sources.ArrayRecordDataSource([str(path)])
        examples: Any = (source[index] for index in range(len(source)))
    else:
        examples = grain.experimental.TFRecordIterDataset(str(path))
    for number, example in enumerate(examples, 1):
        yield (f"record {number}", _field(features.deserialize_example_np(example), field, f"{path}, record {number}"))


def _field(record: Any, field: str, place: str) -> Any:
    if not isinstance(record, dict) or field not in record:
        known = f" It has: {', '.join(record)}. Choose one with --field." if isinstance(record, dict) else ""
        raise UserError(f"{place}: there is no field '{field}'.{known}")
    return record[field]


def _tfds_folder(name: str) -> Path:
    """The newest prepared version of a dataset such as `c4/en`."""
    root = Path(os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")).expanduser()
    versions = [marker.parent for marker in (root / name).glob(f"[0-9]*.*/{TFDS_MARKER}")]
    if not versions:
        raise UserError(f"{root} holds no prepared '{name}'. Run `tfds build {name}`, or set TFDS_DATA_DIR.")
    return max(versions, key=lambda folder: [int(part) for part in folder.name.split(".") if part.isdigit()])
