"""Keeping two processes from training one run.

On a file system, a run's `.lock` is held with `flock`. The kernel frees it when the process ends, however it ends, so
it never goes stale.

An object store has no locks, so there a run has *leases*: `.lock`, `.lock.1` and so on. Only the last counts, and its
owner keeps renewing it. Once it has run out, whoever creates the next one has the run.
"""

import contextlib
import fcntl
import itertools
import os
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import filelock

from attnres_jax.base.messages import note
from attnres_jax.base.paths import is_remote, write_text
from attnres_jax.records.files import LOCK, DamagedRecordError, StoredRecord

LEASE_SECONDS = 120.0
_RENEWALS_PER_LEASE = 6
# `is_locked` holds a lock for an instant, which must not be taken for another process's training.
_SECONDS_TO_OUTWAIT_A_PROBE = 0.1


class Lease(StoredRecord):
    """The lock of a run in an object store."""

    FILE: ClassVar[str] = LOCK

    owner: str
    """A random name that the holder gave itself."""

    until: float
    """When it runs out unless it is renewed, in seconds since 1970."""


def lock(folder: Path) -> contextlib.AbstractContextManager[bool]:
    """Holds the run in `folder` for a `with` block. It gives False, without waiting, if another process has the run."""
    return _hold_lease(folder) if is_remote(folder) else _hold_file_lock(folder)


def is_locked(folder: Path) -> bool:
    """Tells whether a process holds the run in `folder`. It writes nothing, so it works on a read-only folder."""
    if is_remote(folder):
        return _is_leased(folder, _next_number(folder) - 1)
    # `filelock` cannot probe. It creates the file and opens it for writing, and its locks are all exclusive, so that
    # two probes at once would each take the other for a running run.
    try:
        with (folder / LOCK).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    return False


@contextlib.contextmanager
def _hold_file_lock(folder: Path) -> Iterator[bool]:
    # The fallback is a marker file, which could outlive a killed process and which `is_locked` would not see.
    file_lock = filelock.FileLock(folder / LOCK, fallback_to_soft=False)
    with contextlib.ExitStack() as held:
        with contextlib.suppress(filelock.Timeout):
            held.enter_context(file_lock.acquire(timeout=_SECONDS_TO_OUTWAIT_A_PROBE, poll_interval=0.02))
        yield file_lock.is_locked


@contextlib.contextmanager
def _hold_lease(folder: Path) -> Iterator[bool]:
    number = _next_number(folder)
    owner = uuid.uuid4().hex
    if _is_leased(folder, number - 1) or not _create_lease(_lease_path(folder, number), owner):
        yield False
        return

    released = threading.Event()
    renewer = threading.Thread(target=_keep_renewing, args=(folder, number, owner, released), daemon=True)
    renewer.start()
    try:
        yield True
    finally:
        released.set()
        renewer.join()
        # It is not deleted, or a process that looked long ago could create it again beside a later one.
        write_text(_lease_path(folder, number), Lease(owner=owner, until=0).to_text())


def _create_lease(path: Any, owner: str) -> bool:
    """Of all that try, the store lets only one create the object. A remote path also has `fs` and `path`."""
    try:
        path.fs.pipe_file(path.path, _fresh_lease(owner).encode(), mode="create")
    except FileExistsError:
        # The client repeats a request whose answer was lost, and then meets its own object.
        lease = _read_lease(path)
        return lease is not None and lease.owner == owner
    return True


def _keep_renewing(folder: Path, number: int, owner: str, released: threading.Event) -> None:
    while not released.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
        # There are more tries before it runs out. A store's client has errors of its own, such as gcsfs's HttpError.
        with contextlib.suppress(Exception):
            if _lease_path(folder, number + 1).exists():
                _give_way(folder)
                return
            write_text(_lease_path(folder, number), _fresh_lease(owner))


def _give_way(folder: Path) -> None:
    """This process was frozen or cut off for too long. Any further write could spoil its successor's."""
    note(f"Another process has taken over {folder}, since its lease ran out.")
    os._exit(os.EX_TEMPFAIL)


def _fresh_lease(owner: str) -> str:
    return Lease(owner=owner, until=time.time() + LEASE_SECONDS).to_text()


def _is_leased(folder: Path, number: int) -> bool:
    lease = _read_lease(_lease_path(folder, number)) if number >= 0 else None
    return lease is not None and lease.until > time.time()


def _read_lease(path: Path) -> Lease | None:
    try:
        return Lease.read_file(path)
    except DamagedRecordError:
        # An empty file is the lock of a local folder that was copied here. A living holder soon writes a sound one.
        return None


def _next_number(folder: Path) -> int:
    """Returns the number of the first lease that does not exist yet."""
    return next(number for number in itertools.count() if not _lease_path(folder, number).exists())


def _lease_path(folder: Path, number: int) -> Path:
    return folder / (f"{LOCK}.{number}" if number else LOCK)
