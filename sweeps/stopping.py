"""Turns Ctrl-C and SIGTERM into a request to save and stop."""

import os
import signal
import sys
import threading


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

    def follow_parent(self) -> None:
        """Stops when the parent closes our stdin, as it also does by dying."""

        def watch() -> None:
            os.read(sys.stdin.fileno(), 1)
            self.signal = self.signal or signal.SIGTERM

        threading.Thread(target=watch, daemon=True).start()

    def _note(self, number: int, _: object) -> None:
        self.signal = number
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
