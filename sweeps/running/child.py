"""The driver's handle on a worker process, which trains the runs of one job."""

import contextlib
import json
import multiprocessing.connection
import os
import subprocess
import time
from collections.abc import Iterable

from attnres_jax.base.messages import note
from sweeps.placement.machine import Share
from sweeps.running import worker
from sweeps.running.protocol import Order, Reply, as_line

_SECONDS_BETWEEN_CHECKS = 0.1
_SECONDS_TO_EXIT_AFTER_CLOSING = 0.005
# A process that waits for a dead disk cannot be killed, and must not hold up the others' end.
_SECONDS_TO_DIE = 5


class Child:
    """A worker on one share of the machine. None of the methods waits for its training.

    What the worker prints on stderr is passed on as notes, line by line. So it cannot garble the progress bars or
    another job's lines, and it shows in a notebook.
    """

    def __init__(self, share: Share) -> None:
        replies, workers_replies = os.pipe()
        errors, workers_errors = os.pipe()
        self._replies = _LineReader(replies)
        self._errors = _LineReader(errors)
        try:
            with share.pinned():
                self._process = subprocess.Popen(
                    [*worker.COMMAND, "child", str(workers_replies)],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stderr=workers_errors,
                    pass_fds=[workers_replies],
                    env={**os.environ, **share.environment},
                )
        finally:
            os.close(workers_replies)
            os.close(workers_errors)
        self.exit_status: int | None = None
        """It is None until `listen` has found that the worker has exited."""

    def send(self, order: Order) -> None:
        """Orders a run."""
        assert self._process.stdin is not None
        # If the worker has just died, its exit status says why.
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(as_line(order))

    def listen(self) -> list[Reply]:
        """Returns the replies that have come since the last call."""
        # This comes first, so that a worker's last words are never missed.
        self.exit_status = self._process.poll()
        for line in self._errors.read():
            note(line.decode(errors="replace"))
        replies = [Reply.model_validate(json.loads(line)) for line in self._replies.read()]
        if self.exit_status is not None:
            self._release()
        return replies

    def ask_to_stop(self) -> None:
        """Closes the worker's stdin, which makes it save and exit."""
        assert self._process.stdin is not None
        self._process.stdin.close()

    def kill(self) -> None:
        """Ends the worker at once."""
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_DIE)
        self._release()

    def _release(self) -> None:
        self.ask_to_stop()
        self._replies.close()
        self._errors.close()

    @staticmethod
    def wait_for_any(children: Iterable["Child"]) -> None:
        """Returns as soon as one of the workers has something to say, and after a moment in any case."""
        descriptors = []
        for child in children:
            if child._replies.is_closed:
                time.sleep(_SECONDS_TO_EXIT_AFTER_CLOSING)
                return
            descriptors += [reader.descriptor for reader in (child._replies, child._errors) if not reader.is_closed]
        multiprocessing.connection.wait(descriptors, _SECONDS_BETWEEN_CHECKS)


class _LineReader:
    """The reading end of a pipe. It closes itself once the other end is closed."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor = descriptor
        self.is_closed = False
        self._unfinished = b""

    def read(self) -> list[bytes]:
        """Returns the whole lines that have come, without waiting for any."""
        if self.is_closed:
            return []
        try:
            data = os.read(self.descriptor, 2**20)
        except BlockingIOError:
            return []
        if not data:
            self.close()
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        return lines

    def close(self) -> None:
        """Closes the pipe, if that has not happened yet."""
        if not self.is_closed:
            self.is_closed = True
            os.close(self.descriptor)
