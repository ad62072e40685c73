"""Where a run's metrics go: to metrics.jsonl always, and to TensorBoard and Weights & Biases on request."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from attnres_jax.base.errors import import_extra
from attnres_jax.base.paths import cache_folder, is_remote
from attnres_jax.config import RunConfig
from attnres_jax.records.metrics import MetricsLine, append_metrics, rewind_metrics

# A tracker is given each line as it is logged.
type Tracker = Callable[[MetricsLine], None]

# An object cannot be appended to, and may be replaced only about once a second.
_SECONDS_BETWEEN_UPLOADS = 30.0


def check_installed(config: RunConfig) -> None:
    """Refuses a run that asks for a tracker whose package is missing, before anything is trained."""
    if config.logging.tensorboard:
        import_extra("tensorboardX", "tensorboard")
    if config.logging.wandb_project:
        import_extra("wandb", "wandb")


class Monitor:
    """Hands each line of metrics to the run's file and to its trackers.

    Args:
        config: The run's settings.
        folder: The run's folder.
        identity: The run's identity, which is its id at Weights & Biases.
        step: The step that the run resumes from. Lines of later steps are dropped.
        active: Whether this host writes anything. Only the leading host does.
    """

    def __init__(self, config: RunConfig, folder: Path, identity: str, step: int, active: bool) -> None:
        self.folder = folder
        self._active = active
        self._unwritten: list[MetricsLine] = []
        self._last_flush = time.monotonic()
        self._trackers: list[Tracker] = []
        self._cleanup = contextlib.ExitStack()
        if not active:
            return
        rewind_metrics(folder, step)
        self._cleanup.callback(self.flush)
        if config.logging.tensorboard:
            self._trackers.append(self._cleanup.enter_context(_tensorboard(folder, step)))
        if config.logging.wandb_project:
            self._trackers.append(self._cleanup.enter_context(_wandb(config, folder, identity)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._cleanup.__exit__(*error)

    def log(self, line: MetricsLine) -> None:
        """Records one line. On a local disk it is written at once, and to an object store now and then."""
        if not self._active:
            return
        self._unwritten.append(line)
        if not is_remote(self.folder) or time.monotonic() - self._last_flush > _SECONDS_BETWEEN_UPLOADS:
            self.flush()
        for tracker in self._trackers:
            tracker(line)

    def flush(self) -> None:
        """Writes the lines that are still waiting."""
        lines = self._unwritten
        self._unwritten = []
        self._last_flush = time.monotonic()
        if lines:
            append_metrics(self.folder, lines)


@contextlib.contextmanager
def _tensorboard(folder: Path, resumed_from: int) -> Iterator[Tracker]:
    tensorboard = import_extra("tensorboardX", "tensorboard")
    with tensorboard.SummaryWriter(str(folder / "tensorboard"), purge_step=resumed_from + 1) as writer:

        def track(line: MetricsLine) -> None:
            for name, value in line.to_json().items():
                if isinstance(value, float):
                    writer.add_scalar(name, value, line.step)

        yield track


@contextlib.contextmanager
def _wandb(config: RunConfig, folder: Path, identity: str) -> Iterator[Tracker]:
    wandb = import_extra("wandb", "wandb")
    with wandb.init(
        project=config.logging.wandb_project,
        id=identity,
        name=config.name,
        config=config.model_dump(mode="json"),
        resume="allow",
        dir=cache_folder("wandb") if is_remote(folder) else folder,
    ) as run:
        run.define_metric("*", step_metric="step")  # Its own step could not go back on resuming.
        yield lambda line: run.log(line.to_json())
