"""The driver's handle on a worker, which is a child process."""

import contextlib
import json
import multiprocessing.connection
import os
import subprocess
import time
from collections.abc import Callable, Iterable

from attnres_jax.base.messages import note
from sweeps.placement.machine import Share
from sweeps.running import protocol
from sweeps.running.protocol import Order, Reply, as_line

_SECONDS_BETWEEN_CHECKS = 0.1
_SECONDS_TO_EXIT_AFTER_CLOSING = 0.005
# A process that waits for a dead disk cannot be killed, and must not hold up the others' end.
_SECONDS_TO_DIE = 5


class WorkerProcess:
    """A worker on one share of the machine. None of the methods waits for its work.

    Args:
        share: What confines it.
        on_output: Is given what it prints, line by line. As notes, these cannot garble the progress bars or another
            job's lines, and they show in a notebook.
    """

    def __init__(self, share: Share, on_output: Callable[[str], None] = note) -> None:
        self._on_output = on_output
        replies, workers_replies = os.pipe()
        output, workers_output = os.pipe()
        self._replies = _LineReader(replies)
        self._output = _LineReader(output)
        try:
            with share.pinned():
                self._process = subprocess.Popen(
                    [*protocol.COMMAND, "child", str(workers_replies)],
                    stdin=subprocess.PIPE,
                    stdout=workers_output,
                    stderr=workers_output,
                    pass_fds=[workers_replies],
                    env={**os.environ, **share.environment},
                )
        finally:
            os.close(workers_replies)
            os.close(workers_output)
        self.pid = self._process.pid
        self.exit_status: int | None = None
        """It is None until `listen` has found that the worker has exited."""

    def send(self, order: Order) -> None:
        assert self._process.stdin is not None
        # If the worker has just died, its exit status says why.
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(as_line(order))
            self._process.stdin.flush()

    def listen(self) -> list[Reply]:
        """Returns the replies that have come since the last call."""
        # This comes first, so that a worker's last words are never missed.
        self.exit_status = self._process.poll()
        for line in self._output.read():
            self._on_output(line.decode(errors="replace"))
        replies = [Reply.model_validate(json.loads(line)) for line in self._replies.read()]
        if self.exit_status is not None:
            self._release()
        return replies

    def ask_to_stop(self) -> None:
        """Closes the worker's stdin, which makes it save and exit."""
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()

    def kill(self) -> None:
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_DIE)
        self._release()

    def _release(self) -> None:
        self.ask_to_stop()
        self._replies.close()
        self._output.close()

    @staticmethod
    def wait_for_any(workers: Iterable["WorkerProcess"]) -> None:
        """Returns as soon as one of the workers has something to say, and after a moment in any case."""
        descriptors = []
        for worker in workers:
            if worker._replies.is_closed:
                time.sleep(_SECONDS_TO_EXIT_AFTER_CLOSING)
                return
            descriptors += [reader.descriptor for reader in (worker._replies, worker._output) if not reader.is_closed]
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
        if not self.is_closed:
            self.is_closed = True
            os.close(self.descriptor)
