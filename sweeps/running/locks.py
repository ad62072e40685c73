"""Keeping two processes from training one run."""

import contextlib
import fcntl
import json
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from attnres_jax import records

LEASE_SECONDS = 120.0
SETTLE_SECONDS = 3.0


def lock(folder: Path) -> contextlib.AbstractContextManager[bool]:
    """Yields False if another process has the run."""
    return _lease(folder / records.LOCK) if records.is_remote(folder) else _flock(folder / records.LOCK)


def is_locked(folder: Path) -> bool:
    path = folder / records.LOCK
    if records.is_remote(folder):
        return _lease_holder(path) is not None
    if not path.exists():
        return False
    with path.open() as file:
        return not _try_flock(file.fileno(), fcntl.LOCK_SH)


@contextlib.contextmanager
def _flock(path: Path) -> Iterator[bool]:
    """The kernel frees it when the process ends, so it never goes stale."""
    with path.open("a") as file:
        for _ in range(3):  # `is_locked` holds it for an instant.
            if _try_flock(file.fileno(), fcntl.LOCK_EX):
                yield True
                return
            time.sleep(0.02)
        yield False


def _try_flock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def _lease(path: Path) -> Iterator[bool]:
    """Object stores have no locks. The holder renews a lease; of two that start together, the later writer wins."""
    owner, released = uuid.uuid4().hex, threading.Event()

    def renew() -> None:
        records.write(path, {"owner": owner, "until": time.time() + LEASE_SECONDS})

    def keep_renewing() -> None:
        while not released.wait(LEASE_SECONDS / 6):
            with contextlib.suppress(OSError):  # There are five more tries before it runs out.
                renew()

    if _lease_holder(path) is None:
        renew()
        time.sleep(SETTLE_SECONDS)
    if _lease_holder(path) != owner:
        yield False
        return
    renewer = threading.Thread(target=keep_renewing, daemon=True)
    renewer.start()
    try:
        yield True
    finally:
        released.set()
        renewer.join()
        path.unlink(missing_ok=True)


def _lease_holder(path: Path) -> str | None:
    try:
        lease = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):  # An empty file is the lock of a folder that was copied here.
        return None
    return lease["owner"] if lease["until"] > time.time() else None
