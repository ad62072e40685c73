"""Grids of cells as they stand in a file, and the sheet that a header row makes of one."""

import dataclasses
import re
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

from analysis.sources.names import fold, spreadsheet_plain
from attnres_jax.records import UserError

MAX_ROWS = 100_000
MAX_COLUMNS = 5_000
_INVISIBLE = re.compile("[\u200b\u200e\u200f\u2060]")
_SUMMARY_ROW = re.compile(r"(grand |sub)?totals?:?|sum|mean|average|avg|median")

type Cell = str | float  # A float only where the file's format has numbers of its own.


class Row(NamedTuple):
    number: int
    cells: list[Any]


class Grid(NamedTuple):
    name: str  # Empty when it is one reading of the whole file.
    rows: list[Row]


@dataclasses.dataclass
class Sheet:
    path: Path
    row_numbers: list[int]
    columns: dict[str, list[Cell]]
    skipped: list[int]  # Rows of notes and totals.

    def keep(self, wanted: list[bool]) -> None:
        def kept[T](items: list[T]) -> list[T]:
            return [item for item, keep in zip(items, wanted, strict=True) if keep]

        self.row_numbers = kept(self.row_numbers)
        self.columns = {header: kept(cells) for header, cells in self.columns.items()}

    def error(self, index: int, problem: str) -> UserError:
        return UserError(f"{self.path}, row {self.row_numbers[index]}: {problem}")


def too_large(path: Path, limit: str) -> UserError:
    return UserError(f"{path} is over the limit of {limit}. A table needs one row per finished run.")


def clean(value: Any) -> Cell:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return float(value) if abs(value) < 1e308 else float("nan")
    text = "" if value is None else " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", str(value))).split())
    return spreadsheet_plain(text[2:-1] if re.fullmatch(r'="[^"]*"', text) else text)


def as_text(cell: Cell) -> str:
    return cell if isinstance(cell, str) else f"{cell:.15g}"


def header_of(row: Row) -> list[str]:
    header = [as_text(clean(cell)) for cell in row.cells]
    return [header[0].removeprefix("# "), *header[1:]] if header else []


def make_sheet(path: Path, grid: Grid, header_index: int) -> Sheet:
    header = header_of(grid.rows[header_index])
    if len(header) > MAX_COLUMNS:
        raise too_large(path, f"{MAX_COLUMNS:,} columns")
    folded_header = [fold(name) for name in header]
    numbers, body, skipped = [], [], []
    for row in grid.rows[header_index + 1 :]:
        cells = [clean(cell) for cell in row.cells]
        filled = [cell for cell in cells if cell != ""]
        if not filled or (fold(cells[0]) == folded_header[0] and list(map(fold, cells)) == folded_header):
            continue
        first = fold(filled[0])
        if len(filled) == 1 or first.startswith("# ") or _SUMMARY_ROW.fullmatch(first):
            skipped.append(row.number)
        elif any(cell != "" for cell in cells[len(header) :]):
            raise UserError(
                f"{path}, row {row.number}: {len(cells)} cells under a header of {len(header)}. "
                "Put quotation marks around values that contain the delimiter."
            )
        else:
            numbers.append(row.number)
            body.append(cells + [""] * (len(header) - len(cells)))
    if len(body) > MAX_ROWS:
        raise too_large(path, f"{MAX_ROWS:,} rows")
    columns: dict[str, list[Cell]] = {}
    for index, name in enumerate(header):
        cells = [row[index] for row in body]
        if name and columns.setdefault(name, cells) != cells:
            columns[f"{name} (column {index + 1})"] = cells
    return Sheet(path, numbers, columns, skipped)
