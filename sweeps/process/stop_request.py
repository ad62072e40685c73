"""Turns Ctrl-C and SIGTERM into a request to save and stop."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Self

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def exit_status_for(signal_number: int) -> int:
    """Returns the status with which, as in a shell, a process says that this signal ended it."""
    return 128 + signal_number


class StoppedError(Exception):
    """The work was asked to stop before its end, and the same call resumes it. Its text says whether all was saved.

    Args:
        unsaved: A sentence about each run that did not save.
    """

    def __init__(self, unsaved: Sequence[str] = ()) -> None:
        super().__init__(list(unsaved))
        self.unsaved = list(unsaved)

    def __str__(self) -> str:
        if not self.unsaved:
            return "Stopped and saved. Run the same command to resume."
        return "\n".join([*self.unsaved, "Stopped. Run the same command to resume."])


class StopRequest:
    """Says whether work should save and stop. A new one says no until `request` is called."""

    def __init__(self) -> None:
        self._signal: int | None = None
        self._has_told_group = False
        self._step_listeners: list[Callable[[int], None]] = []

    @classmethod
    def from_signals(cls) -> Self:
        """Returns a request that Ctrl-C and SIGTERM make. It takes both over for the rest of this process's life.

        A second Ctrl-C ends the process at once.
        """
        stop = cls()
        for number in _STOP_SIGNALS:
            signal.signal(number, stop._handle)
        # Python runs a handler only in the main thread, which may be stuck in compiled code. It also writes each
        # signal's number to this pipe, at once.
        reading_end, writing_end = os.pipe()
        os.set_blocking(writing_end, False)
        signal.set_wakeup_fd(writing_end)
        threading.Thread(target=stop._listen, args=(reading_end,), daemon=True).start()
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

        for listener in self._step_listeners:
            listener(step)
        if not hosts.in_group():
            return self()
        if self() and not self._has_told_group:
            self._has_told_group = True
            os.kill(os.getpid(), signal.SIGTERM)  # In a group that signal is JAX's, which tells the others.
        return hosts.preempted(step)

    @contextlib.contextmanager
    def telling(self, listener: Callable[[int], None]) -> Iterator[None]:
        """Passes on to `listener` each step about which a training loop asks during a `with` block."""
        self._step_listeners.append(listener)
        try:
            yield
        finally:
            self._step_listeners.remove(listener)

    @property
    def exit_status(self) -> int:
        """The status with which a process that has stopped should exit."""
        # A host that was stopped by another host's SIGTERM has had no signal itself.
        return exit_status_for(self._signal or signal.SIGTERM)

    def _handle(self, number: int, frame: object) -> None:
        self._signal = number
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)

    def _listen(self, descriptor: int) -> None:
        while self._signal is None:
            (number,) = os.read(descriptor, 1)
            if number in _STOP_SIGNALS:
                self._signal = number
