"""Where a run's metrics go: to metrics.jsonl always, and to TensorBoard and Weights & Biases on request.

Those two are the trackers. One that fails never costs the run.
"""

import contextlib
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from attnres_jax.base.errors import import_extra
from attnres_jax.base.messages import warn
from attnres_jax.base.paths import cache_folder, check_fences, is_remote, make_folder, write_bytes
from attnres_jax.config import RunConfig
from attnres_jax.records.heartbeat import Heartbeat
from attnres_jax.records.metrics import MetricsLine, append_metrics, rewind_metrics

_SECONDS_BETWEEN_HEARTBEATS = 5.0

# A tracker is given each line as it is logged.
type Tracker = Callable[[MetricsLine], None]

# An object cannot be appended to, and may be replaced only about once a second.
SECONDS_BETWEEN_UPLOADS = 30.0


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
            check_fences()
            (self.folder / Heartbeat.FILE).unlink(missing_ok=True)

    def flush(self) -> None:
        lines = self._unwritten
        self._unwritten = []
        self._last_flush = time.monotonic()
        if lines:
            append_metrics(self.folder, lines)


def check_installed(config: RunConfig) -> None:
    """Refuses a run that asks for a tracker whose package is missing, before anything is trained."""
    if config.logging.tensorboard:
        import_extra("tensorboardX", "tensorboard")
    if config.logging.wandb_project:
        import_extra("wandb", "wandb")


@contextlib.contextmanager
def open_trackers(config: RunConfig, folder: Path, identity: str, resumed_from: int) -> Iterator[list[Tracker]]:
    wanted = {}
    if config.logging.tensorboard:
        wanted["TensorBoard"] = _tensorboard(folder / "tensorboard", resumed_from)
    if config.logging.wandb_project:
        wanted["Weights & Biases"] = _wandb(config, folder, identity)
    with contextlib.ExitStack() as closing:
        yield [closing.enter_context(_forgiving(name, opener)) for name, opener in wanted.items()]


@contextlib.contextmanager
def _forgiving(name: str, opener: contextlib.AbstractContextManager[Tracker]) -> Iterator[Tracker]:
    """Turns a tracker's first error into a warning. It is still given later lines, as an outage may pass."""
    has_warned = False

    @contextlib.contextmanager
    def forgiven() -> Iterator[None]:
        nonlocal has_warned
        try:
            yield
        except Exception as error:
            if not has_warned:
                warn(f"{name} failed and may lack metrics. Training goes on, and metrics.jsonl has them all: {error}")
            has_warned = True

    def track(line: MetricsLine) -> None:
        if tracker is not None:
            with forgiven():
                tracker(line)

    tracker = None
    closing = contextlib.ExitStack()
    with forgiven():
        tracker = closing.enter_context(opener)
    try:
        yield track
    finally:
        with forgiven():
            closing.close()


@contextlib.contextmanager
def _tensorboard(folder: Path, resumed_from: int) -> Iterator[Tracker]:
    """`SummaryWriter` writes in a thread, after whose first error it blocks for ever. This writes in the caller's."""
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.summary import scalar

    make_folder(folder)
    with contextlib.ExitStack() as closing:
        local = Path(closing.enter_context(tempfile.TemporaryDirectory())) if is_remote(folder) else folder
        writer = closing.enter_context(contextlib.closing(EventsWriter(str(local / "events"))))
        next_flush_time = 0.0

        def flush() -> None:
            writer.flush()
            for file in local.iterdir() if is_remote(folder) else []:
                write_bytes(folder / file.name, file.read_bytes())

        def track(line: MetricsLine) -> None:
            nonlocal next_flush_time
            for name, value in _tagged(line).items():
                if isinstance(value, float):
                    writer.write_event(Event(wall_time=time.time(), step=line.step, summary=scalar(name, value)))
            if time.monotonic() >= next_flush_time:
                next_flush_time = time.monotonic() + SECONDS_BETWEEN_UPLOADS
                flush()

        # This makes TensorBoard drop what an earlier process logged beyond its last checkpoint.
        writer.write_event(Event(step=resumed_from + 1, session_log=SessionLog(status=SessionLog.START)))
        closing.callback(flush)
        yield track


@contextlib.contextmanager
def _wandb(config: RunConfig, folder: Path, identity: str) -> Iterator[Tracker]:
    wandb = import_extra("wandb", "wandb")

    def start(run_id: str) -> Any:
        return wandb.init(
            project=config.logging.wandb_project,
            id=run_id,
            name=config.name,
            config=config.model_dump(mode="json"),
            resume="allow",
            dir=cache_folder("wandb") if is_remote(folder) else folder,
        )

    try:
        run = start(identity)
    except wandb.errors.CommError:
        run = start(f"{identity}-{uuid.uuid4().hex[:6]}")  # The id of a run that was deleted is never accepted again.
    with run:
        run.define_metric("*", step_metric="step")  # Its own step could not go back on resuming.
        yield lambda line: run.log(_tagged(line))


def _tagged(line: MetricsLine) -> dict[str, Any]:
    """Gives each number of a further validation set or of the scheme a tag of its own, such as `scheme/gate/3`."""
    values = line.to_json()
    for field in ("eval_losses", "scheme"):
        for name, numbers in values.pop(field, {}).items():
            for index, number in np.ndenumerate(np.array(numbers, dtype=float)):
                if np.isfinite(number):
                    values["/".join([field, name, *map(str, index)])] = float(number)
    return values
