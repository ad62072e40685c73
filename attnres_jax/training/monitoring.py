"""Where a run's metrics go: to metrics.jsonl always, and to TensorBoard and Weights & Biases on request."""

import contextlib
import time
from pathlib import Path
from typing import Any, Self

from attnres_jax.base.paths import is_remote
from attnres_jax.config import RunConfig
from attnres_jax.records.heartbeat import Heartbeat
from attnres_jax.records.metrics import MetricsLine, append_metrics, rewind_metrics
from attnres_jax.training.trackers import SECONDS_BETWEEN_UPLOADS, Tracker, open_trackers

_SECONDS_BETWEEN_HEARTBEATS = 5.0


class Monitor:
    """Hands each line of metrics to the run's file and to its trackers, and keeps the run's heartbeat.

    Args:
        config: The run's settings.
        folder: The run's folder.
        identity: The run's identity, which is its id at Weights & Biases.
        step: The step that the run resumes from. Lines of later steps are dropped.
        active: Whether this host writes anything. Only the leading host does.
        source: As for `rewind_metrics`.
        validates_again: As for `rewind_metrics`.
    """

    def __init__(
        self,
        config: RunConfig,
        folder: Path,
        identity: str,
        step: int,
        active: bool,
        source: Path | None = None,
        validates_again: bool = False,
    ) -> None:
        self.folder = folder
        self._active = active
        self._unwritten: list[MetricsLine] = []
        self._last_flush = time.monotonic()
        self._next_heartbeat = 0.0
        self._trackers: list[Tracker] = []
        self._cleanup = contextlib.ExitStack()
        if not active:
            return
        rewind_metrics(folder, step, source, validates_again)
        self.beat(step)
        self._cleanup.callback(self.flush)
        self._trackers = self._cleanup.enter_context(open_trackers(config, folder, identity, step))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._cleanup.__exit__(*error)

    def log(self, line: MetricsLine) -> None:
        """Records one line. On a local disk it is written at once, and to an object store now and then."""
        if not self._active:
            return
        self._unwritten.append(line)
        if not is_remote(self.folder) or time.monotonic() - self._last_flush > SECONDS_BETWEEN_UPLOADS:
            self.flush()
        for tracker in self._trackers:
            tracker(line)

    def beat(self, step: int, force: bool = False) -> None:
        """Notes that `step` updates are done. Unless it is forced, this writes only every few seconds."""
        now = time.monotonic()
        if not self._active or (now < self._next_heartbeat and not force):
            return
        self._next_heartbeat = now + (
            SECONDS_BETWEEN_UPLOADS if is_remote(self.folder) else _SECONDS_BETWEEN_HEARTBEATS
        )
        with contextlib.suppress(OSError):  # A run does not fail for want of a heartbeat.
            Heartbeat(step=step, time=time.time()).write(self.folder)

    def end_heartbeat(self) -> None:
        """Deletes the heartbeat of a run that has ended, whose result will say when."""
        if self._active:
            (self.folder / Heartbeat.FILE).unlink(missing_ok=True)

    def flush(self) -> None:
        """Writes the lines that are still waiting."""
        lines = self._unwritten
        self._unwritten = []
        self._last_flush = time.monotonic()
        if lines:
            append_metrics(self.folder, lines)
