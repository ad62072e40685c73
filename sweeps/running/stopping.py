"""Turns Ctrl-C and SIGTERM into a request to save and stop."""

import os
import signal
from typing import Self


def exit_status_for(signal_number: int) -> int:
    """Returns the status with which, as in a shell, a process says that this signal ended it."""
    return 128 + signal_number


class StoppedError(Exception):
    """The work was asked to stop before its end. What was training is saved, and the same call resumes it."""


class StopRequest:
    """Says whether work should save and stop. A new one says no until `request` is called."""

    def __init__(self) -> None:
        self._signal: int | None = None
        self._has_told_group = False

    @classmethod
    def from_signals(cls) -> Self:
        """Returns a request that Ctrl-C and SIGTERM make. It takes both over for the rest of this process's life.

        A second Ctrl-C ends the process at once.
        """
        stop = cls()
        signal.signal(signal.SIGINT, stop._handle)
        signal.signal(signal.SIGTERM, stop._handle)
        return stop

    def request(self) -> None:
        """Asks for a stop, as SIGTERM does. Any thread may call it."""
        if self._signal is None:
            self._signal = signal.SIGTERM

    def __call__(self) -> bool:
        """Tells whether a stop has been asked for."""
        return self._signal is not None

    def at_step(self, step: int) -> bool:
        """Tells a training loop whether to stop after `step`. The hosts of a group all get yes at the same step."""
        from attnres_jax.parallel import hosts  # It imports JAX, which must wait until the handlers are set.

        if not hosts.in_group():
            return self()
        if self() and not self._has_told_group:
            self._has_told_group = True
            os.kill(os.getpid(), signal.SIGTERM)  # In a group that signal is JAX's, which tells the others.
        return hosts.preempted(step)

    @property
    def exit_status(self) -> int:
        """The status with which a process that has stopped should exit."""
        # A host that was stopped by another host's SIGTERM has had no signal itself.
        return exit_status_for(self._signal or signal.SIGTERM)

    def _handle(self, number: int, frame: object) -> None:
        self._signal = number
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
