"""Where a run's metrics go: metrics.jsonl always, TensorBoard and Weights & Biases on request."""

import contextlib
import time
from pathlib import Path
from typing import Any, Self

from attnres_jax import records
from attnres_jax.base.errors import import_extra
from attnres_jax.base.paths import cache_folder
from attnres_jax.config import RunConfig

# An object cannot be appended to, and may be replaced only about once a second.
_SECONDS_BETWEEN_UPLOADS = 30.0


def check_installed(config: RunConfig) -> None:
    if config.logging.tensorboard:
        import_extra("tensorboardX", "tensorboard")
    if config.logging.wandb_project:
        import_extra("wandb", "wandb")


class Monitor:
    """Only the leading host is `active`."""

    def __init__(self, config: RunConfig, folder: Path, identity: str, step: int, active: bool) -> None:
        self.folder, self.active = folder, active
        self._pending: list[records.Record] = []
        self._flushed = time.monotonic()
        self._exit = contextlib.ExitStack()
        self._board: Any = None
        self._wandb: Any = None
        if not active:
            return
        records.rewind_metrics(folder, step)
        self._exit.callback(self.flush)
        if config.logging.tensorboard:
            writer = import_extra("tensorboardX", "tensorboard").SummaryWriter
            self._board = self._exit.enter_context(writer(str(folder / "tensorboard"), purge_step=step + 1))
        if config.logging.wandb_project:
            self._wandb = self._exit.enter_context(
                import_extra("wandb", "wandb").init(
                    project=config.logging.wandb_project,
                    id=identity,
                    name=config.name,
                    config=config.model_dump(mode="json"),
                    resume="allow",
                    dir=cache_folder("wandb") if records.is_remote(folder) else folder,
                )
            )
            self._wandb.define_metric("*", step_metric="step")  # Its own step could not go back on resuming.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._exit.__exit__(*error)

    def log(self, line: records.Record) -> None:
        if not self.active:
            return
        self._pending.append(line)
        if not records.is_remote(self.folder) or time.monotonic() - self._flushed > _SECONDS_BETWEEN_UPLOADS:
            self.flush()
        for name, value in line.items() if self._board else ():
            if isinstance(value, float):
                self._board.add_scalar(name, value, line["step"])
        if self._wandb:
            self._wandb.log(line)

    def flush(self) -> None:
        pending, self._pending, self._flushed = self._pending, [], time.monotonic()
        if pending:
            records.append_metrics(self.folder, pending)
