"""Telling a run that hangs from one that is slow to stop.

No fixed time limit can do that, since a large model may take an hour to save. But a healthy run keeps giving signs of
life: it takes a step, or the files in its folder grow. So a run that was asked to stop is given up only after a
silence, which may be longer for a run whose steps are slow or whose state is large. Its use of the CPU is no such sign,
as a collective that waits for ever keeps a core busy.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from attnres_jax.records.run import last_checkpoint
from sweeps.planning.runs import Run
from sweeps.process.stop_request import StopRequest

# The silence that every run is allowed.
SECONDS_OF_SILENCE = 30.0
# On top of that, this many of the longest gaps between two of its steps so far.
_GAPS_OF_SILENCE = 10
# And the time to write its state slowly, up to the size at which a file must have appeared even in an object store.
_STATE_BYTES_PER_PARAMETER = 12
_MOST_UNSEEN_BYTES = 4e9
_SLOW_BYTES_PER_SECOND = 20e6
_LOOKS_PER_SILENCE = 6
_SECONDS_BETWEEN_CHECKS = 0.2


class Watchdog:
    """Watches one run for signs of life."""

    def __init__(self, run: Run, folder: Path) -> None:
        self._run = run
        self._folder = folder
        self._last_step_time: float | None = None
        self._longest_gap = 0.0
        self._last_sign_time = 0.0
        self._next_look_time = 0.0
        self._stored_bytes: int | None = None

    @property
    def seconds(self) -> float:
        """How long the run may be silent."""
        state_bytes = _STATE_BYTES_PER_PARAMETER * self._run.account.total_params
        seconds_to_write = min(state_bytes, _MOST_UNSEEN_BYTES) / _SLOW_BYTES_PER_SECOND
        return SECONDS_OF_SILENCE + _GAPS_OF_SILENCE * self._longest_gap + seconds_to_write

    def saw_step(self) -> None:
        """Takes note that the run has just taken a step."""
        now = time.monotonic()
        if self._last_step_time is not None:
            self._longest_gap = max(self._longest_gap, now - self._last_step_time)
        self._last_step_time = now
        self._last_sign_time = now

    def has_run_out(self) -> bool:
        """Tells whether the run has been silent for too long. Call it often, from the moment of the stop on."""
        if time.monotonic() < self._next_look_time:
            return False
        stored_bytes = _bytes_in(self._folder)
        now = time.monotonic()
        if stored_bytes != self._stored_bytes:
            self._stored_bytes = stored_bytes
            self._last_sign_time = now
        self._next_look_time = now + self.seconds / _LOOKS_PER_SILENCE
        return now - self._last_sign_time >= self.seconds

    def describe_hang(self) -> str:
        """Says that the run was given up, and what that costs."""
        cause = f"it took no step and wrote nothing for {self.seconds:.0f} s, and was ended"
        return describe_unsaved(self._run, self._folder, cause)


def describe_unsaved(run: Run, folder: Path, cause: str) -> str:
    """Says that a run did not save when it was stopped, why not, and where it will resume."""
    step = last_checkpoint(folder)
    sequel = "It will start again from step 0." if step is None else f"It will resume from step {step}."
    return f"{run.name} did not save: {cause}. {sequel}"


@contextlib.contextmanager
def ending_if_hung(run: Run, folder: Path, stop: StopRequest, farewell: Callable[[str], int]) -> Iterator[None]:
    """Ends this process if the run that trains in the `with` block hangs after a stop.

    It serves a process that no driver watches, or whose driver has died.

    Args:
        run: The run.
        folder: Its folder.
        stop: The request that its training loop asks.
        farewell: Is given a description of the hang, and returns the status to exit with.
    """
    watchdog = Watchdog(run, folder)
    has_ended = threading.Event()

    def watch() -> None:
        while not has_ended.wait(_SECONDS_BETWEEN_CHECKS):
            if stop() and watchdog.has_run_out():
                os._exit(farewell(watchdog.describe_hang()))

    threading.Thread(target=watch, daemon=True).start()
    try:
        with stop.telling(lambda _: watchdog.saw_step()):
            yield
    finally:
        has_ended.set()


def _bytes_in(folder: Path) -> int:
    """Returns the size of a run's files, but for hidden ones: the lock is renewed however stuck its holder is."""
    total = 0
    # A save renames and deletes files while they are counted, which changes the sum as it should.
    with contextlib.suppress(OSError):
        for path in folder.rglob("[!.]*"):
            if path.is_file():
                total += path.stat().st_size
    return total
