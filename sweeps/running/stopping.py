"""Turns Ctrl-C and SIGTERM into a request to save and stop."""

import io
import json
import os
import queue
import signal
import sys
import threading
from collections.abc import Iterator


class StopRequest:
    """Call it to learn whether to stop. A second Ctrl-C ends the process at once."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._told_group = False
        signal.signal(signal.SIGINT, self._note)
        signal.signal(signal.SIGTERM, self._note)

    def __call__(self) -> bool:
        return self.signal is not None

    def at_step(self, step: int) -> bool:
        """The same for a training loop. The hosts of a group must all stop at one step."""
        from attnres_jax.parallel import hosts  # Imports JAX, which must wait until the handlers are set.

        if not hosts.in_group():
            return self()
        if self() and not self._told_group:
            self._told_group = True
            os.kill(os.getpid(), signal.SIGTERM)  # In a group that signal is JAX's, which tells the others.
        return hosts.preempted(step)

    @property
    def exit_status(self) -> int:
        return 128 + (self.signal or signal.SIGTERM)

    def orders(self) -> Iterator[str]:
        """The lines on stdin. When the parent closes it, as it also does by dying, that is a request to stop."""
        lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()

        def watch() -> None:
            # Unbuffered: a thread that holds the lock of sys.stdin would abort the interpreter's exit.
            for line in io.FileIO(sys.stdin.fileno(), closefd=False):
                lines.put(line)
            self.signal = self.signal or signal.SIGTERM
            lines.put(b"")

        threading.Thread(target=watch, daemon=True).start()
        return map(json.loads, iter(lines.get, b""))

    def _note(self, number: int, _: object) -> None:
        self.signal = number
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
