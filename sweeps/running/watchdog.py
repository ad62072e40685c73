"""The watchdog, which tells a run that hangs from one that is slow.

No fixed time limit can do that, since a large model may take an hour to compile or to save. But a healthy run keeps
giving signs of life: it takes a step, it renews its heartbeat while it validates, or its files grow while it saves. So
a run is given up only after a silence, which may be longer for one whose steps are slow or whose state is large.

Until its first step it compiles, and its use of the CPU is a sign too. Later it is none, as a collective that waits for
ever keeps a core busy.

A driver watches its workers from outside, and so notices one that is frozen. A process that has no driver watches
itself, in `ending_if_hung`.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from attnres_jax.records.heartbeat import Heartbeat
from attnres_jax.records.run import last_checkpoint
from sweeps.planning.runs import Run
from sweeps.process.stop_request import StopRequest

# The silence that every run is allowed, while it trains and once somebody waits for it to stop.
SECONDS_WHILE_TRAINING = 900.0
SECONDS_AFTER_STOP = 30.0
# On top of that, this many of the longest gaps between two of its steps so far.
_GAPS_OF_SILENCE = 10
# And the time to write its state slowly, up to the size at which a file must have appeared even in an object store.
_STATE_BYTES_PER_PARAMETER = 12
_MOST_UNSEEN_BYTES = 4e9
_SLOW_BYTES_PER_SECOND = 20e6
_LOOKS_PER_SILENCE = 6
_SECONDS_BETWEEN_CHECKS = 0.2


class Watchdog:
    """Watches one run, and the process `pid` that has just begun to train it."""

    def __init__(self, run: Run, folder: Path, pid: int) -> None:
        self._run = run
        self._folder = folder
        self._pid = pid
        self._start_time = time.monotonic()
        self._seconds_to_first_step = 0.0
        self._last_step_time: float | None = None
        self._longest_gap = 0.0
        self._is_stopping = False
        self._last_look_time = self._start_time
        self._last_seen: object = None
        # Silence is counted in looks. So time does not count in which the watcher was suspended along with the run.
        self._silent_looks = 0

    @property
    def seconds(self) -> float:
        """How long the run may be silent."""
        state_bytes = _STATE_BYTES_PER_PARAMETER * self._run.account.total_params
        seconds_to_write = min(state_bytes, _MOST_UNSEEN_BYTES) / _SLOW_BYTES_PER_SECOND
        # It compiles again at its end, and for less long than at its start.
        least = SECONDS_AFTER_STOP if self._is_stopping else SECONDS_WHILE_TRAINING + self._seconds_to_first_step
        return least + _GAPS_OF_SILENCE * self._longest_gap + seconds_to_write

    def saw_step(self) -> None:
        now = time.monotonic()
        if self._last_step_time is None:
            self._seconds_to_first_step = now - self._start_time
        else:
            self._longest_gap = max(self._longest_gap, now - self._last_step_time)
        self._last_step_time = now
        self._last_look_time = now
        self._silent_looks = 0

    def has_run_out(self, is_stopping: bool) -> bool:
        """Tells whether the run has been silent for too long. Call it often."""
        if is_stopping and not self._is_stopping:
            self._is_stopping = True
            self._silent_looks = 0
        if time.monotonic() >= self._last_look_time + self.seconds / _LOOKS_PER_SILENCE:
            seen = self._look()
            self._silent_looks = self._silent_looks + 1 if seen == self._last_seen else 0
            self._last_seen = seen
            self._last_look_time = time.monotonic()
        return self._silent_looks >= _LOOKS_PER_SILENCE

    def describe_hang(self) -> str:
        return f"it took no step and wrote nothing for {self.seconds:.0f} s, and was ended"

    def _look(self) -> object:
        """Returns what changes as long as the run is alive."""
        heartbeat = cpu_times = None
        with contextlib.suppress(OSError):
            heartbeat = Heartbeat.last(self._folder)
        # A run that is stopped while it compiles has nothing to save.
        if self._last_step_time is None and not self._is_stopping:
            with contextlib.suppress(psutil.Error):
                cpu_times = psutil.Process(self._pid).cpu_times()
        return heartbeat, _bytes_in(self._folder), cpu_times


def describe_unsaved(run: Run, folder: Path, cause: str) -> str:
    """Says that a run ended without saving, why, and where it will resume."""
    step = last_checkpoint(folder)
    sequel = "It will start again from step 0." if step is None else f"It will resume from step {step}."
    return f"{run.name} did not save: {cause}. {sequel}"


@contextlib.contextmanager
def ending_if_hung(
    run: Run,
    folder: Path,
    stop: StopRequest,
    farewell: Callable[[str], int],
    has_driver: Callable[[], bool] = lambda: False,
) -> Iterator[None]:
    """Ends this process if the run that trains in the `with` block hangs.

    Args:
        run: The run.
        folder: Its folder.
        stop: The request that its training loop asks.
        farewell: Is given a description of the hang, and returns the status to exit with.
        has_driver: Tells whether a living driver watches this process, which then leaves it to that.
    """
    watchdog = Watchdog(run, folder, os.getpid())
    has_ended = threading.Event()

    def watch() -> None:
        while not has_ended.wait(_SECONDS_BETWEEN_CHECKS):
            if not has_driver() and watchdog.has_run_out(stop()):
                os._exit(farewell(describe_unsaved(run, folder, watchdog.describe_hang())))

    threading.Thread(target=watch, daemon=True).start()
    try:
        with stop.telling(lambda _: watchdog.saw_step()):
            yield
    finally:
        has_ended.set()


def _bytes_in(folder: Path) -> int:
    """Returns the size of a run's files, but for hidden ones: the lease is renewed however stuck its holder is."""
    total = 0
    # A save renames and deletes files while they are counted, which changes the sum as it should.
    with contextlib.suppress(OSError):
        for path in folder.rglob("[!.]*"):
            if path.is_file():
                total += path.stat().st_size
    return total
