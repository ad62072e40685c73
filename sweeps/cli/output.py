"""What the commands print. Results go to stdout; notes and warnings to stderr."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import rich.box
import rich.console
import rich.table
import rich.text


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def warn(message: str | None) -> None:
    if message:
        note(f"warning: {message}")


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Cells are plain text, so that a user's name like `[red]` is not read as markup."""
    table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in header:
        table.add_column(rich.text.Text(name), overflow="fold")
    for row in rows:
        table.add_row(*(rich.text.Text(str(cell)) for cell in row))
    console = rich.console.Console(width=None if sys.stdout.isatty() else 240)
    console.print(rich.text.Text(title, style="bold"), table, "", sep="\n")
