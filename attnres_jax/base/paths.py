"""Paths on a local disk or in an object store, atomic writes, and the folder of caches."""

import contextlib
import contextvars
import errno
import hashlib
import itertools
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from attnres_jax.base import buckets
from attnres_jax.base.errors import AbsentError, UserError, import_extra

# A file with this suffix is still being written, or was when its writer died.
PARTIAL_SUFFIX = ".partial"
DAMAGED_SUFFIX = ".damaged"
_CLOUD_STORAGE = ("gs://", "gcs://")
_BUCKET_SCHEMES = (*_CLOUD_STORAGE, "s3://")

_is_offline = contextvars.ContextVar("is_offline", default=False)
_fences: list[Callable[[], None]] = []
os.register_at_fork(after_in_child=_fences.clear)  # A child does not hold its parent's leases.


def is_remote(location: str | Path) -> bool:
    """Tells whether `location` is a URL such as `gs://bucket/study`."""
    return "://" in str(location)


@contextlib.contextmanager
def offline(is_wanted: bool = True) -> Iterator[None]:
    """Makes `locate` raise an `AbsentError` for any URL during a `with` block, so that no bucket is contacted."""
    token = _is_offline.set(is_wanted)
    try:
        yield
    finally:
        _is_offline.reset(token)


def locate(location: str | Path, check_bucket: bool = True) -> Path:
    """Returns an absolute local path, or for a URL an object with the same interface."""
    if not is_remote(location):
        return Path(location).expanduser().absolute()
    if _is_offline.get():
        raise AbsentError(f"{location} was not opened, as this command contacts no bucket.")
    if not isinstance(location, str):
        return location
    upath = import_extra("upath", "cloud")
    try:
        # Other hosts write too, so a listing must never come from a cache.
        path = upath.UPath(location, use_listings_cache=False)
    except ValueError as error:
        raise UserError(f"{location}: {error}") from None
    if check_bucket and location.startswith(_CLOUD_STORAGE):
        buckets.check_access(path)
    return path


def make_folder(folder: Path) -> None:
    """Makes a folder and its parents. A bucket has no folders, and its client would create the bucket instead."""
    if not str(folder).startswith(_BUCKET_SCHEMES):
        folder.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def fenced_by(fence: Callable[[], None]) -> Iterator[None]:
    """Has `check_fences` call `fence` during a `with` block, in every thread."""
    _fences.append(fence)
    try:
        yield
    finally:
        _fences.remove(fence)


def check_fences() -> None:
    """Ends a process that has lost a lease. The functions here call it, as must all else that changes a held folder."""
    for fence in list(_fences):
        fence()


def write_text(path: Path, text: str) -> None:
    """Is `write_bytes` for text, which it encodes as UTF-8."""
    write_bytes(path, text.encode())


def write_bytes(path: Path, data: bytes) -> None:
    """Replaces `path` in one step, so that a crash or a full disk leaves the old content whole."""
    check_fences()
    replace_file(path, data, before_renaming=check_fences)


def replace_file(path: Path, data: bytes, before_renaming: Callable[[], None] = lambda: None) -> None:
    """Is `write_bytes` without the fences, for the leases themselves."""
    if is_remote(path):
        # An object appears whole or not at all, and renaming one is not atomic.
        _put_object(path, data)
        return
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        before_renaming()
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _put_object(path: Any, data: bytes) -> None:
    """This is one request. A file object of gcsfs takes two, and after a failed upload it can crash Python 3.12."""
    path.fs.pipe_file(path.path, data)


def delete_tree(folder: Any) -> None:
    """Deletes a folder, if it exists, with all that it holds. A remote path also has `fs` and `path`.

    What is written into the folder meanwhile may stay, which is no error. A failed save leaves such writes under way,
    and Orbax has no way to wait for them.
    """
    if not folder.exists():
        return
    check_fences()
    if is_remote(folder):
        folder.fs.rm(folder.path, recursive=True)
    else:
        shutil.rmtree(folder, onexc=_pass_over_late_writes)


def _pass_over_late_writes(function: object, path: str, error: BaseException) -> None:
    """Raises an error of `rmtree`, unless it says that a file came or went after its folder was listed."""
    is_late_write = isinstance(error, OSError) and error.errno in (errno.ENOTEMPTY, errno.ENOENT)
    if not is_late_write:
        raise error


def set_aside(path: Path) -> Path:
    """Renames a damaged file to a free name beside it, so that it can be made anew and is not lost. Returns that."""
    names = (f"{path.name}{DAMAGED_SUFFIX}{number or ''}" for number in itertools.count())
    new_path = next(path.with_name(name) for name in names if not path.with_name(name).exists())
    check_fences()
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


def file_hash(path: Path) -> str | None:
    """Returns a file's SHA-256, or None if there is no such file."""
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
