"""Progress of one run on stderr: a bar on a terminal, plain lines elsewhere."""

import datetime
import sys
import time
from typing import Self

import rich.console
import rich.progress

SECONDS_BETWEEN_LINES = 10.0


class Progress:
    def __init__(self, name: str, steps: int, tokens_per_step: int) -> None:
        self.name, self.steps, self.tokens_per_step = name, steps, tokens_per_step
        self._last_line = float("-inf")
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(bar_width=None),
            rich.progress.TextColumn("{task.fields[text]}"),
            console=rich.console.Console(stderr=True),
            transient=True,
            refresh_per_second=2,
            expand=True,
        )
        self._task = self._bar.add_task(name, total=steps, text="compiling")

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if sys.stderr.isatty():
            self._bar.stop()

    def update(self, step: int, loss: float, seconds_per_step: float) -> None:
        left = datetime.timedelta(seconds=round((self.steps - step) * seconds_per_step))
        rate = self.tokens_per_step / seconds_per_step
        text = f"step {step}/{self.steps}  loss {loss:.4f}  {rate:,.0f} tokens/s  {left} left"
        if sys.stderr.isatty():
            self._bar.update(self._task, completed=step, text=text)
        elif time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            print(f"{self.name}  {text}", file=sys.stderr, flush=True)
