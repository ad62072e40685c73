"""The driver's handle on the worker process that trains its runs."""

import contextlib
import json
import os
import select
import subprocess
from collections.abc import Callable
from pathlib import Path

from sweeps.running import worker

_SECONDS_BETWEEN_CHECKS = 0.05


class Child:
    """Has runs trained by a worker, which it starts when there is none.

    It orders a run by writing the folder as a line of JSON to the worker's stdin. The worker ends a run by writing a
    byte to a pipe, if it will take another, or else by exiting.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._replies = -1

    def train(self, folder: Path, should_stop: Callable[[], bool]) -> int:
        """Waits until the run that `folder` announces has ended or is saved, and returns the worker's exit status."""
        process = self._living_worker()
        assert process.stdin is not None
        order = json.dumps(str(folder)) + "\n"
        # If the worker has just died, its exit status says why.
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(order.encode())
        if self._wait_for_reply(process, should_stop):
            return worker.DONE
        return self.close()

    def close(self) -> int:
        """Closes the worker's stdin, which makes it save and stop, then waits for it and returns its exit status."""
        process = self._process
        if process is None:
            return worker.DONE
        self._process = None
        process.communicate()
        os.close(self._replies)
        return process.returncode

    def _living_worker(self) -> subprocess.Popen[bytes]:
        if self._process is not None and self._process.poll() is None:
            return self._process
        self.close()
        self._replies, workers_end = os.pipe()
        command = [*worker.COMMAND, "child", str(workers_end)]
        self._process = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, pass_fds=[workers_end])
        os.close(workers_end)
        return self._process

    def _wait_for_reply(self, process: subprocess.Popen[bytes], should_stop: Callable[[], bool]) -> bool:
        """Returns True once the worker asks for another run, and False if it exits or should be stopped."""
        while process.poll() is None and not should_stop():
            readable, _, _ = select.select([self._replies], [], [], _SECONDS_BETWEEN_CHECKS)
            if readable:
                # A pipe whose writer has exited is readable too, and gives no byte.
                return os.read(self._replies, 1) != b""
        return False
