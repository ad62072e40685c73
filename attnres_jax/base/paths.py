"""Paths on a local disk or in an object store, atomic writes, and the folder of caches."""

import itertools
import os
import uuid
from pathlib import Path

from attnres_jax.base.errors import UserError, import_extra

# A file with this suffix is still being written, or was when its writer died.
PARTIAL_SUFFIX = ".partial"
DAMAGED_SUFFIX = ".damaged"


def is_remote(location: str | Path) -> bool:
    """Tells whether `location` is a URL such as `gs://bucket/study`."""
    return "://" in str(location)


def locate(location: str | Path) -> Path:
    """Returns an absolute local path, or for a URL an object with the same interface."""
    if not is_remote(location):
        return Path(location).expanduser().absolute()
    if not isinstance(location, str):
        return location
    upath = import_extra("upath", "cloud")
    try:
        # Other hosts write too, so a listing must never come from a cache.
        return upath.UPath(location, use_listings_cache=False)
    except ValueError as error:
        raise UserError(f"{location}: {error}") from None


def write_text(path: Path, text: str) -> None:
    """Is `write_bytes` for text, which it encodes as UTF-8."""
    write_bytes(path, text.encode())


def write_bytes(path: Path, data: bytes) -> None:
    """Replaces `path` in one step, so that a crash or a full disk leaves the old content whole."""
    if is_remote(path):
        # An object appears whole or not at all, and renaming one is not atomic.
        path.write_bytes(data)
        return
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def set_aside(path: Path) -> Path:
    """Renames a damaged file to a free name beside it, so that it can be made anew and is not lost. Returns that."""
    names = (f"{path.name}{DAMAGED_SUFFIX}{number or ''}" for number in itertools.count())
    new_path = next(path.with_name(name) for name in names if not path.with_name(name).exists())
    path.rename(new_path)
    return new_path


def cache_folder(name: str) -> Path:
    """Makes and returns a folder under `$ATTNRES_CACHE`, by default `~/.cache/attnres`. It is safe to delete."""
    default_root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "attnres"
    root = Path(os.environ.get("ATTNRES_CACHE") or default_root)
    folder = root.expanduser().absolute() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot create the cache folder {folder}: {error.strerror}. Set ATTNRES_CACHE to a writable one."
        ) from None
    return folder
