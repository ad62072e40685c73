"""The files that a user's sources stand for: listing them, telling their formats, and opening their text."""

import codecs
import contextlib
import enum
import glob
import io
import itertools
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

import fsspec

from attnres_jax.base.errors import UserError, import_extra
from attnres_jax.base.paths import is_remote

TFDS_PREFIX = "tfds:"
_TFDS_MARKER = "dataset_info.json"
_MOST_NAMES = 8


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

_METADATA_STEMS = ("readme", "license", "licence", "copying", "citation", "changelog", "md5sums", "sha256sums")
_METADATA_NAMES = "dataset_info.json dataset_infos.json dataset_dict.json state.json features.json _success"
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


def is_metadata(name: PurePath) -> bool:
    """Tells whether a name is that of a file which comes with a dataset and is no part of it, such as a README."""
    lowered = name.name.lower()
    if lowered in _METADATA_NAMES.split() or lowered.endswith(("~", *_BY_PRODUCTS.split())):
        return True
    if name.match("cache-*.arrow"):  # `map` and `filter` of Hugging Face datasets leave the same rows again in these.
        return True
    return lowered.partition(".")[0] in _METADATA_STEMS and format_by_name(name) in (None, Format.TEXT)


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


class NoSuchSourceError(UserError):
    """Nothing is at a source's path, and nothing matches it as a pattern."""


class SourceFile(NamedTuple):
    """A file that a source stands for."""

    path: Path
    name: PurePath
    """Its path below the folder that all sources share. Only this part can name a split."""

    origin: str | None
    """The folder or pattern that it was found by, or None if it was given by hand."""

    format: Format
    size: int


class _Source(NamedTuple):
    folder: Path
    paths: list[Path]
    origin: str | None


def list_files(sources: Sequence[str], store: Path | None = None) -> list[SourceFile]:
    """Returns the files that the sources stand for, in order and each once, without hidden ones.

    Args:
        sources: Files, folders, patterns such as `data/*.parquet`, and names such as `tfds:c4/en`.
        store: The folder that is being written. It may lie inside a source, and is no part of it.
    """
    if not sources:
        raise UserError("Name at least one file or folder to read.")
    found = [_expand(source) for source in sources]
    shared = Path(os.path.commonpath([os.path.abspath(source.folder) for source in found]))

    files: dict[Path, SourceFile] = {}
    for source in found:
        # Between sources that share nothing, the folders above them, such as /home/dev, say nothing of splits.
        root = shared if shared.name else Path(os.path.abspath(source.folder))
        if not shared.name and source.origin:
            root = root.parent
        for path in source.paths:
            if store in path.parents:
                continue
            name = PurePath(os.path.relpath(path, root))
            size = path.stat().st_size if path.is_file() else 0
            if path not in files:
                files[path] = SourceFile(path, name, source.origin, format_of(path), size)
            elif source.origin is None:
                files[path] = files[path]._replace(origin=None)
    return list(files.values())


def _expand(source: str) -> _Source:
    if is_remote(source):
        raise UserError(f"{source}: sources must be on a local disk. Copy or mount it first.")
    if source.startswith(TFDS_PREFIX):
        path = _tfds_folder(source.removeprefix(TFDS_PREFIX)).absolute()
    else:
        path = Path(os.path.expanduser(source)).absolute()
    if os.path.isdir(path):
        return _Source(path, sorted(_walk(path)), source)
    if os.path.exists(path):
        return _Source(path.parent, [path], None)

    # Folders that exist are taken literally, even if their names hold brackets.
    existing = next(parent for parent in path.parents if os.path.isdir(parent))
    pattern = str(path.relative_to(existing))
    matches = []
    if glob.escape(pattern) != pattern:
        matches = [existing / match for match in glob.glob(pattern, root_dir=existing, recursive=True)]
    if not matches:
        raise NoSuchSourceError(f"{path} does not exist.")
    paths = itertools.chain.from_iterable(_walk(match) if match.is_dir() else [match] for match in matches)
    return _Source(existing, sorted(set(paths)), source)


def _walk(root: Path) -> Iterator[Path]:
    """Yields the files under `root`. A link to a folder, and a token store, are yielded and not entered."""

    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}.")

    for folder, subfolders, names in root.walk(on_error=refuse):
        visible = [name for name in subfolders if not name.startswith(".")]
        stores = [name for name in visible if _is_store(folder / name)]
        subfolders[:] = [name for name in visible if name not in stores]
        yield from (folder / name for name in names + stores if not name.startswith("."))


def _is_store(folder: Path) -> bool:
    return os.path.exists(folder / "prepare.json") and os.path.lexists(folder / "train.bin")


def _tfds_folder(name: str) -> Path:
    """Returns the folder of the newest prepared version of a dataset such as `c4/en`."""
    root = Path(os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")).expanduser()
    folders = [marker.parent for marker in (root / name).glob(f"[0-9]*.*/{_TFDS_MARKER}")]
    if not folders:
        raise UserError(f"{root} holds no prepared '{name}'. Run `tfds build {name}`, or set TFDS_DATA_DIR.")

    def version(folder: Path) -> list[int]:
        return [int(part) for part in folder.name.split(".") if part.isdigit()]

    return max(folders, key=version)


def some_of(files: Sequence[SourceFile]) -> str:
    """Returns the names of the files, or of the first few and a count of the rest."""
    names = ", ".join(printable(str(file.name)) for file in files[:_MOST_NAMES])
    others = len(files) - _MOST_NAMES
    return f"{names} and {others:,} more" if others > 0 else names


def printable(text: str) -> str:
    """Returns a user's text with escapes for whatever a terminal would act on or could not show."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
