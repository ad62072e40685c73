"""Progress on stderr: a bar on a terminal, and plain lines elsewhere."""

import sys
import time
from typing import Self

import rich.console
import rich.progress

from attnres_jax.base.messages import note

SECONDS_BETWEEN_LINES = 10.0


class Bar:
    """Shows the progress of one job while its `with` block lasts."""

    def __init__(self, name: str, total: int, visible: bool = True) -> None:
        self.name = name
        self._is_visible = visible
        self._is_live = visible and sys.stderr.isatty()
        self._next_line_time = 0.0
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(bar_width=None),
            rich.progress.TextColumn("{task.fields[text]}"),
            console=rich.console.Console(stderr=True),
            transient=True,
            refresh_per_second=2,
            expand=True,
        )
        self._task = self._bar.add_task(name, total=total, text="starting")

    def __enter__(self) -> Self:
        if self._is_live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            self._bar.stop()

    def show(self, done: int, text: str) -> None:
        """Moves the bar to `done`. Without a terminal it prints `text`, but only every few seconds."""
        if self._is_live:
            self._bar.update(self._task, completed=done, text=text)
        elif self._is_visible and time.monotonic() >= self._next_line_time:
            self._next_line_time = time.monotonic() + SECONDS_BETWEEN_LINES
            note(f"{self.name}  {text}")
