"""A table's cells as they stand in its file, before anything is known of what they mean.

Each limit on its size is checked before the work that would grow past it.
"""

import dataclasses
import math
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from analysis.sources.names import listing, spreadsheet_plain, words
from attnres_jax.base.errors import UserError

MAX_BYTES = 50 * 2**20
MAX_ROWS = 100_000
MAX_COLUMNS = 5_000
# Rows times columns, whether or not the cells are filled.
MAX_CELLS = 20_000_000
MAX_VARIANTS = 200
# A file may hold titles, notes and totals beside its rows.
ROWS_OF_NOTES = 100


# Every table that we write has this column. It holds the version of the format.
FORMAT_COLUMN = "attnres_format"

_INVISIBLE = re.compile("[\u200b\u200e\u200f\u2060\ufeff]")
# Spreadsheets export ="007" to keep a cell as text.
_TEXT_FORMULA = re.compile(r'^="([^"]*)"$')

# A cell is a float only where the file's format has numbers of its own. An empty one is "".
type Cell = str | float


def too_large(path: Path, limit: str) -> UserError:
    """Returns the refusal of a file that would take too long or too much memory to read."""
    return UserError(f"{path} is over the limit of {limit}. A table needs one row per finished run.")


def check_shape(path: Path, rows: int, columns: int) -> None:
    """Raises `too_large` for the first limit that such a table is over."""
    if rows > MAX_ROWS:
        raise too_large(path, f"{MAX_ROWS:,} rows")
    if columns > MAX_COLUMNS:
        raise too_large(path, f"{MAX_COLUMNS:,} columns")
    if rows * columns > MAX_CELLS:
        raise too_large(path, f"{MAX_CELLS:,} cells, with {rows:,} rows of {columns:,} columns")


class CellGrid(NamedTuple):
    """Rows that may hold the table, by the number under which an editor shows them."""

    rows: dict[int, list[Any]]

    name: str = ""
    """The sheet, or the place in a text. It is empty if the grid is one reading of the whole file."""

    unread_rows: int = 0
    """How many more it has. Of a grid that is over the limit, only enough is read to judge its header."""


@dataclasses.dataclass
class RawTable:
    """The rows below a header. `cells` is indexed by their numbers, and `warnings` says what was assumed."""

    path: Path
    cells: pd.DataFrame
    warnings: list[str]

    def __getitem__(self, header: str) -> list[Cell]:
        return self.cells[header].tolist()

    @property
    def headers(self) -> list[str]:
        return list(self.cells.columns)

    def header(self, name: str, option: str) -> str:
        """Returns the header that the user means by `name` in `option`."""
        header = find_header(name, self.headers)
        if header is None:
            raise UserError(f"{option}: {self.path} has no column '{name}'. It has: {listing(self.headers, 30)}.")
        return header

    def skip_notes(self, is_note: pd.Series) -> None:
        if is_note.any():
            self.warnings.append(f"Skipped rows that hold a note or a total: {listing(self.cells.index[is_note])}.")
        self.cells = self.cells[~is_note]
        if self.cells.empty:
            raise UserError(f"{self.path} has a header but no rows.")


def find_header(name: str, headers: Iterable[str]) -> str | None:
    """Returns the header that the user means by `name`, forgiving letter case and then punctuation."""
    headers = list(headers)
    for spelling in (str, str.casefold, words):
        wanted = spelling(name)
        for header in headers:
            if spelling(header) == wanted:
                return header
    return None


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
