"""What a command does before its slow imports: it lets go of its terminal, and spares the garbage collector."""

import atexit
import errno
import gc
import io
import os
import signal
import sys
from collections.abc import Buffer
from typing import TextIO

# What a write gives when its pipe has no reader, its terminal has hung up, or its descriptor is closed.
_NOBODY_LISTENS = (errno.EPIPE, errno.EIO, errno.EBADF)
_STANDARD_DESCRIPTORS = (0, 1, 2)
_ALLOCATIONS_BETWEEN_COLLECTIONS = 200_000


def spare_the_collector() -> None:
    """Makes the garbage collector run rarely, and not at all when the process exits.

    Importing and tracing make millions of objects that stay alive. By default Python scans them again and again.
    """
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


def outlive_terminal() -> None:
    """Ignores SIGHUP, and from now on drops any output that nobody is left to read. Call it in the main thread."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    _fill_closed_descriptors()
    # A stream that somebody has replaced is theirs to look after.
    if sys.stdout is sys.__stdout__:
        sys.stdout = _forgiving(1, like=sys.stdout)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _forgiving(2, like=sys.stderr)


def _fill_closed_descriptors() -> None:
    """Otherwise the next file to be opened would get the number of stdout or stderr, and their text with it."""
    descriptor = os.open(os.devnull, os.O_RDWR)
    while descriptor in _STANDARD_DESCRIPTORS:
        os.set_inheritable(descriptor, True)
        descriptor = os.open(os.devnull, os.O_RDWR)
    os.close(descriptor)


def _forgiving(descriptor: int, like: TextIO | None) -> TextIO:
    """`like` is None if the process was started with that descriptor closed."""
    if like is None:
        return open(os.devnull, "w", errors="backslashreplace")
    file = io.BufferedWriter(_ForgivingFile(descriptor, "w", closefd=False))
    return io.TextIOWrapper(file, encoding=like.encoding, errors=like.errors, line_buffering=True)


class _ForgivingFile(io.FileIO):
    def write(self, data: Buffer, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in _NOBODY_LISTENS:
                raise
            return memoryview(data).nbytes
