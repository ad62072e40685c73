"""Grids of cells as they stand in a file, and the sheet that a header row makes of one."""

import dataclasses
import itertools
import math
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from analysis.sources.names import listing, spreadsheet_plain

# Every table that we write has this column. It holds the version of the format.
FORMAT_COLUMN = "attnres_format"

_INVISIBLE = re.compile("[\u200b\u200e\u200f\u2060\ufeff]")
# Spreadsheets export ="007" to keep a cell as text.
_TEXT_FORMULA = re.compile(r'^="([^"]*)"$')

# A cell is a float only where the file's format has numbers of its own.
type Cell = str | float


class Row(NamedTuple):
    """The raw cells of one row, and the number under which an editor shows it."""

    number: int
    cells: list[Any]


class Grid(NamedTuple):
    """Rows that may hold the table. The name is empty if the grid is one reading of the whole file."""

    name: str
    rows: list[Row]

    unread_rows: int = 0
    """How many more it has. Of a grid that is over the limit, only enough is read to judge its header."""


@dataclasses.dataclass
class Sheet:
    """A table's cells by header, before anything is known of what they mean."""

    path: Path
    row_numbers: list[int]
    columns: dict[str, list[Cell]]

    @property
    def is_ours(self) -> bool:
        """Whether this program wrote the table, so that its names mean exactly what they say."""
        return FORMAT_COLUMN in self.columns

    def keep(self, wanted: Sequence[bool]) -> None:
        """Drops the rows for which `wanted` is false."""
        self.row_numbers = list(itertools.compress(self.row_numbers, wanted))
        self.columns = {header: list(itertools.compress(cells, wanted)) for header, cells in self.columns.items()}

    def describe_headers(self) -> str:
        """Lists the headers for a message."""
        return listing(self.columns, 30)


def clean(value: Any) -> Cell:
    """Turns a raw value into a number, or into text without stray spaces and a spreadsheet's escapes."""
    if value is None or value == "":
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        # JSON allows integers that no float holds.
        return float(value) if abs(value) < 1e308 else math.nan
    text = unicodedata.normalize("NFC", _INVISIBLE.sub("", str(value)))
    text = " ".join(text.split())
    return spreadsheet_plain(_TEXT_FORMULA.sub(r"\1", text))


def as_text(cell: Cell) -> str:
    """Writes a cell as text, and a whole number without a decimal point."""
    return cell if isinstance(cell, str) else f"{cell:.15g}"
