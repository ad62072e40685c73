"""Progress on stderr: bars on a terminal, and plain lines elsewhere."""

import datetime
import sys
import time
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Self

import rich.console
import rich.live
import rich.progress_bar
import rich.table
import rich.text

from attnres_jax.base.messages import note

SECONDS_BETWEEN_LINES = 10.0


class Row(NamedTuple):
    """How far one piece of work has come."""

    name: str
    done: float
    total: float
    text: str


class Bars:
    """Shows the progress of several pieces of work while its `with` block lasts."""

    def __init__(self, visible: bool = True) -> None:
        self._is_visible = visible
        self._next_line_time = 0.0
        self._live: rich.live.Live | None = None
        if visible and sys.stderr is not None and sys.stderr.isatty():
            console = rich.console.Console(stderr=True)
            self._live = rich.live.Live(console=console, transient=True, refresh_per_second=2)

    def __enter__(self) -> Self:
        if self._live is not None:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live is not None:
            self._live.stop()

    @property
    def is_live(self) -> bool:
        """Whether the rows are redrawn in place, so that one which says little costs nothing."""
        return self._live is not None

    def draw(self, rows: Sequence[Row]) -> None:
        """Replaces the bars by `rows`. Without a terminal it prints their texts, but only every few seconds."""
        if self._live is not None:
            self._live.update(_as_table(rows))
        elif self._is_visible and time.monotonic() >= self._next_line_time:
            self._next_line_time = time.monotonic() + SECONDS_BETWEEN_LINES
            note("\n".join(f"{row.name}  {row.text}" for row in rows))


class Bar(Bars):
    """Shows the progress of one piece of work while its `with` block lasts."""

    listener: ClassVar[Callable[[int, str], None] | None] = None
    """If it is set, no bar is shown, and it gets the arguments of `show`. A worker sets it, to tell its driver."""

    def __init__(self, name: str, total: int, visible: bool = True) -> None:
        super().__init__(visible and Bar.listener is None)
        self.name = name
        self._total = total
        if self.is_live:
            self.show(0, "starting")

    def show(self, done: int, text: str) -> None:
        if Bar.listener is not None:
            Bar.listener(done, text)
        self.draw([Row(self.name, done, self._total, text)])


def as_duration(seconds: float) -> str:
    """Returns a length of time in the form 1:02:03."""
    return str(datetime.timedelta(seconds=round(seconds)))


def _as_table(rows: Sequence[Row]) -> rich.table.Table:
    """The names are plain text, so that a user's name like `[red]` is not read as markup."""
    table = rich.table.Table.grid(padding=(0, 1), expand=True)
    table.add_column(no_wrap=True)
    table.add_column(ratio=1)
    table.add_column(no_wrap=True)
    for row in rows:
        bar = rich.progress_bar.ProgressBar(total=row.total, completed=row.done)
        table.add_row(rich.text.Text(row.name), bar, rich.text.Text(row.text))
    return table
