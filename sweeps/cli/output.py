"""How the commands print their results on stdout."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import rich.box
import rich.console
import rich.table
import rich.text

# A table that goes to a file or a pipe is not folded to the width of a terminal.
_WIDTH_WITHOUT_TERMINAL = 240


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
