"""The driver's handle on the worker process that trains its runs."""

import contextlib
import json
import os
import select
import subprocess
from collections.abc import Callable
from pathlib import Path

from sweeps.running import worker


class Child:
    """A worker ends a run by writing a byte, if it will take another, or by exiting. Then a new one starts."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def train(self, folder: Path, should_stop: Callable[[], bool]) -> int:
        """The run's exit status."""
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._start()
        assert self._process is not None and self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(f"{json.dumps(str(folder))}\n".encode())
        while self._process.poll() is None and not should_stop():
            if select.select([self._replies], [], [], 0.05)[0]:
                if os.read(self._replies, 1):
                    return 0
                break
        return self.close()

    def close(self) -> int:
        """Closes the worker's stdin, which makes it save and stop, and waits for it."""
        process, self._process = self._process, None
        if process is None:
            return 0
        process.communicate()
        os.close(self._replies)
        return process.returncode

    def _start(self) -> None:
        self._replies, theirs = os.pipe()
        command = [*worker.COMMAND, "child", str(theirs)]
        self._process = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, pass_fds=[theirs])
        os.close(theirs)
