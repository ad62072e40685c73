"""What kind of file a path is, from its suffixes and its first bytes, and how its text is opened."""

import codecs
import contextlib
import enum
import io
import json
import sys
from collections.abc import Iterator
from pathlib import Path, PurePath

import fsspec

from attnres_jax.base.errors import UserError, import_extra


class Format(enum.StrEnum):
    """A kind of file. Its value names it in messages."""

    TEXT = "text"
    JSON = "JSON"
    JSON_LINES = "JSON Lines"
    CSV = "CSV"
    TSV = "TSV"
    PARQUET = "Parquet"
    ARROW = "Arrow"
    TFDS = "TFDS"
    TOKENS = "token"
    BINARY = "binary"
    MEDIA = "image or other non-text"
    ARCHIVE = "archive"
    POINTER = "Git LFS pointer"
    IRREGULAR = "irregular"


# The formats that hold one document in a field of each record.
RECORDS = (Format.JSON, Format.JSON_LINES, Format.CSV, Format.TSV, Format.PARQUET, Format.ARROW, Format.TFDS)

# fsspec could infer these, but it does not know `.zstd`, and of a `.zip` it would silently read only the first file.
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
_ZSTD_MODULE = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"

_CODE = ".py .pyi .ipynb .sh .c .h .cc .cpp .hpp .cu .rs .go .java .js .ts .rb .lua .jl .r .yaml .yml .toml .cfg .svg"
_BY_PRODUCTS = ".md5 .sha1 .sha256 .crc .lock .bak .orig .tmp .part .incomplete"
_SUFFIXES = {
    Format.TEXT: f".txt .text .md .rst {_CODE} {_BY_PRODUCTS}",
    Format.JSON: ".json",
    Format.JSON_LINES: ".jsonl .ndjson",
    Format.CSV: ".csv",
    Format.TSV: ".tsv",
    Format.PARQUET: ".parquet .pq",
    Format.ARROW: ".arrow .feather",
    Format.TFDS: ".array_record .tfrecord",
    Format.TOKENS: ".bin .npy",
    Format.MEDIA: ".png .jpg .jpeg .gif .webp .pdf .docx .xlsx .pkl .pickle .pt .pth .safetensors .idx .pyc",
    Format.ARCHIVE: ".zip .tar .tgz .7z .rar .npz",
}
_FORMAT_BY_SUFFIX = {suffix: format for format, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}

_PAPERWORK_STEMS = ("readme", "license", "licence", "copying", "citation", "changelog", "md5sums", "sha256sums")
_PAPERWORK_NAMES = "dataset_info.json dataset_infos.json dataset_dict.json state.json features.json _success"
_POINTER_START = b"version https://git-lfs.github.com/spec/"
_LONGEST_POINTER = 1024
_SNIFFED_BYTES = 4096


def format_of(path: Path) -> Format:
    """Returns a file's format. Of its suffixes the last that is known decides, and without one its content."""
    if not path.is_file():
        return Format.IRREGULAR
    named = format_by_name(path)
    if named not in (None, Format.TEXT) and path.stat().st_size > _LONGEST_POINTER:
        return named
    start = first_bytes(path)
    if start.startswith(_POINTER_START):
        return Format.POINTER
    if named is not None:
        return named
    if path.suffix.lower() in COMPRESSIONS:
        return Format.TEXT
    is_utf_16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return Format.BINARY if b"\0" in start and not is_utf_16 else Format.TEXT


def format_by_name(name: PurePath) -> Format | None:
    """Returns the format that a name's last known suffix stands for, if it has one."""
    for suffix in reversed(name.suffixes):
        # A shard's suffix carries its number, as in `.tfrecord-00000-of-01024`.
        format = _FORMAT_BY_SUFFIX.get(suffix.lower().partition("-")[0])
        if format is not None:
            return format
    return None


def first_bytes(path: Path) -> bytes:
    """Returns the start of a file as it is on disk."""
    try:
        with path.open("rb") as file:
            return file.read(_SNIFFED_BYTES)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None


def is_code(name: PurePath) -> bool:
    """Tells whether a name is that of a program or of its settings."""
    return name.suffix.lower() in _CODE.split()


def is_paperwork(name: PurePath) -> bool:
    """Tells whether a name is that of a file which comes with a dataset and is no part of it, such as a README."""
    lowered = name.name.lower()
    if lowered in _PAPERWORK_NAMES.split() or lowered.endswith(("~", *_BY_PRODUCTS.split())):
        return True
    if name.match("cache-*.arrow"):  # `map` and `filter` of Hugging Face datasets leave the same rows again in these.
        return True
    return lowered.partition(".")[0] in _PAPERWORK_STEMS and format_by_name(name) in (None, Format.TEXT)


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """Opens a file of UTF-8, or of UTF-16 with a byte order mark. Every kind of line end is read as a line feed."""
    compression = COMPRESSIONS.get(path.suffix.lower())
    if compression == "zstd":
        import_extra(_ZSTD_MODULE, "data")  # Without it, fsspec would not say what to install.
    # `fsspec.open` would take the path for a URL, and misread a name that holds `::`.
    with fsspec.core.OpenFile(fsspec.filesystem("file"), str(path), compression=compression) as stream:
        # Given exactly three bytes, `detect_encoding` goes by the mark alone. Given two or four, it would guess from
        # zero bytes, and take a file of tokens for UTF-16.
        start = stream.peek(3)[:3].ljust(3)
        # Bad bytes pass as surrogates here. They are refused once their line is known.
        yield io.TextIOWrapper(stream, json.detect_encoding(start), errors="surrogateescape")
