"""From the sources that a user names, such as folders and patterns, to the files that they stand for."""

import glob
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import is_remote
from attnres_jax.data.sources.files import Format, format_of

TFDS_PREFIX = "tfds:"
_TFDS_MARKER = "dataset_info.json"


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
