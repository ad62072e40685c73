"""What an error from Orbax means. It passes on TensorStore's errors as text, inside errors of its own."""

import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path

import jax

_LONGEST_SUMMARY = 160
# TensorStore's names for a store that is unreachable, overloaded or closed to us.
_PASSING_STATUS = re.compile(
    r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|CANCELLED|RESOURCE_EXHAUSTED|PERMISSION_DENIED|UNAUTHENTICATED):"
)
_ERRNO_IN_TEXT = re.compile(r"(?:os_error_code='|OS error |\[Errno )(\d+)")
# The system's ways to say that a file is gone, or is not what it was.
_ERRNOS_OF_DAMAGE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR)


def means_damage(error: BaseException) -> bool:
    """Tells whether a failure to read is the fault of what is stored, and not of the machine or the network.

    Only the former may set a checkpoint aside. After the latter, the same checkpoint is good for another try.
    """
    number = _errno(error)
    if number is not None:
        return number in _ERRNOS_OF_DAMAGE
    for cause in _causes(error):
        if isinstance(cause, MemoryError | TimeoutError | ConnectionError | PermissionError | ImportError):
            return False
        if isinstance(cause, jax.errors.JaxRuntimeError) or _PASSING_STATUS.search(str(cause)):
            return False
    return True


def as_os_error(error: BaseException, path: Path) -> OSError | None:
    """Returns the plain `OSError` behind a failure to write to `path`, such as a full disk, if there is one."""
    number = _errno(error)
    return None if number is None else OSError(number, os.strerror(number), str(path))


def summary(error: BaseException) -> str:
    """Returns the start of the message of the error's first cause."""
    *_, first_cause = _causes(error)
    text = " ".join(str(first_cause).split()) or type(first_cause).__name__
    return text if len(text) <= _LONGEST_SUMMARY else f"{text[:_LONGEST_SUMMARY]}..."


def _errno(error: BaseException) -> int | None:
    for cause in _causes(error):
        if isinstance(cause, OSError) and isinstance(cause.errno, int):
            return cause.errno
        found = _ERRNO_IN_TEXT.search(str(cause))
        if found:
            return int(found[1])
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the error, then the one that it was raised from, and so on."""
    while error is not None:
        yield error
        error = error.__cause__
