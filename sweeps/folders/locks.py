"""Keeping two processes from training one run.

On a file system, a run's `.lock` is held with `flock`. The kernel frees it when the process ends, however it ends, so
it never goes stale. An object store has no locks, so there the same file holds a lease, which its owner keeps renewing.
"""

import contextlib
import fcntl
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

import filelock

from attnres_jax.base.paths import is_remote
from attnres_jax.records.files import LOCK, DamagedRecordError, StoredRecord

LEASE_SECONDS = 120.0
# How long a new lease is left to stand before its writer believes that it has won.
SETTLE_SECONDS = 3.0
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
        return _lease_holder(folder) is not None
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
    """Of two processes that start together, the later writer wins."""
    owner = uuid.uuid4().hex
    if _lease_holder(folder) is None:
        _write_lease(folder, owner)
        time.sleep(SETTLE_SECONDS)
    if _lease_holder(folder) != owner:
        yield False
        return

    released = threading.Event()
    renewer = threading.Thread(target=_keep_renewing, args=(folder, owner, released), daemon=True)
    renewer.start()
    try:
        yield True
    finally:
        released.set()
        renewer.join()
        (folder / LOCK).unlink(missing_ok=True)


def _write_lease(folder: Path, owner: str) -> None:
    Lease(owner=owner, until=time.time() + LEASE_SECONDS).write(folder)


def _keep_renewing(folder: Path, owner: str, released: threading.Event) -> None:
    while not released.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
        # There are more tries before it runs out. A store's client has errors of its own, such as gcsfs's HttpError.
        with contextlib.suppress(Exception):
            _write_lease(folder, owner)


def _lease_holder(folder: Path) -> str | None:
    try:
        lease = Lease.read(folder)
    except DamagedRecordError:
        # An empty file is the lock of a local folder that was copied here. A living holder soon writes a sound one.
        return None
    if lease is None or lease.until <= time.time():
        return None
    return lease.owner
