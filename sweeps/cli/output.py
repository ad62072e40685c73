"""What the commands print. Results go to stdout; notes and warnings to stderr."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import rich.box
import rich.console
import rich.table
import rich.text

from attnres_jax.base import messages
from attnres_jax.base.messages import note

__all__ = ["note", "print_json", "print_table", "warn"]

# A table that goes to a file or a pipe is not folded to the width of a terminal.
_WIDTH_WITHOUT_TERMINAL = 240


def warn(message: str | None) -> None:
    """Gives a warning, if there is one."""
    if message:
        messages.warn(message)


def print_json(value: Any) -> None:
    """Prints plain values as strict JSON, which has no NaN and no infinity."""
    print(json.dumps(value, indent=2, allow_nan=False))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Prints a table. Its cells are plain text, so that a user's name like `[red]` is not read as markup."""
    table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in header:
        table.add_column(rich.text.Text(name), overflow="fold")
    for row in rows:
        cells = [rich.text.Text(str(cell)) for cell in row]
        table.add_row(*cells)
    console = rich.console.Console(width=None if sys.stdout.isatty() else _WIDTH_WITHOUT_TERMINAL)
    console.print(rich.text.Text(title, style="bold"), table, "", sep="\n")
