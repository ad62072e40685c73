"""Output folders, and locking a run against other processes."""

import contextlib
import fcntl
import time
from collections.abc import Iterator
from pathlib import Path

from attnres_jax import records
from attnres_jax.errors import UserError


def local_folder(text: str) -> Path:
    if "://" in text:
        raise UserError(f"{text}: object stores are not supported. Use a local or mounted folder.")
    return Path(text).expanduser().absolute()


@contextlib.contextmanager
def lock(folder: Path) -> Iterator[int | None]:
    """Yields a descriptor that holds the run's lock, or None if another process has it.

    The kernel frees the lock when the last process with the descriptor ends, so it never goes stale.
    """
    with (folder / records.LOCK).open("a") as file:
        for _ in range(3):  # `is_locked` holds it for an instant.
            if _try_lock(file.fileno(), fcntl.LOCK_EX):
                yield file.fileno()
                return
            time.sleep(0.02)
        yield None


def is_locked(folder: Path) -> bool:
    if not (folder / records.LOCK).exists():
        return False
    with (folder / records.LOCK).open() as file:
        return not _try_lock(file.fileno(), fcntl.LOCK_SH)


def is_done(folder: Path) -> bool:
    """A diverged run would diverge again. A failed one gets another try."""
    result = records.read(folder / records.RESULT)
    return result is not None and result["status"] != "failed"


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
