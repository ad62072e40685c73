"""Recognising a full disk and a lack of memory, which each library reports in its own way."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
# The words of XLA's allocators and of its TPU compiler, and those of C++.
_NO_MEMORY = ("out of memory", "failed to allocate", "error allocating device buffer", "bad_alloc")


class DiskFullError(OSError):
    """There is no room to write. It is no fault of the run that met it, and every other run would meet it too."""

    @classmethod
    def under(cls, folder: Path) -> "DiskFullError":
        """Returns the error for the disk that holds `folder`."""
        return cls(
            f"The disk that holds {folder} is full, or its quota is used up. Finished runs and whole checkpoints are "
            "kept. Free some space, for instance with `attnres clean`, then run the same command to resume."
        )


def is_full_disk(error: BaseException) -> bool:
    """Tells whether a full disk led to `error`. TensorStore gives no `OSError`, but quotes the system's words."""
    for cause in _causes(error):
        if isinstance(cause, DiskFullError) or any(os.strerror(number) in str(cause) for number in _NO_ROOM):
            return True
    return False


@contextlib.contextmanager
def naming_full_disk(folder: Path) -> Iterator[None]:
    """Raises a `DiskFullError` in place of any error of a `with` block that a full disk led to."""
    try:
        yield
    except Exception as error:
        if is_full_disk(error):
            raise DiskFullError.under(folder) from error
        raise


def is_out_of_memory(error: BaseException) -> bool:
    """Tells whether a lack of memory, on a device or on the host, led to `error`."""
    for cause in _causes(error):
        if isinstance(cause, MemoryError) or any(words in str(cause).lower() for words in _NO_MEMORY):
            return True
    return False


def _causes(error: BaseException) -> Iterator[BaseException]:
    """Yields an error and all that led to it."""
    seen = set()
    waiting: list[BaseException | None] = [error]
    while waiting:
        cause = waiting.pop()
        if cause is None or id(cause) in seen:
            continue
        seen.add(id(cause))
        yield cause
        waiting += [cause.__cause__, cause.__context__]
        if isinstance(cause, BaseExceptionGroup):
            waiting += cause.exceptions
