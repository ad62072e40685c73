"""Grids from an xlsx workbook, one for each visible sheet."""

import bisect
import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from analysis.sources.tables.sheet import MAX_BYTES, MAX_COLUMNS, Grid, Row, too_large
from attnres_jax.base.errors import UserError

# Cells that are merged down one column, such as B4:B7.
_MERGED_DOWN = re.compile(rb"""mergeCell\s+ref=["']([A-Z]+)(\d+):\1(\d+)["']""")

# The filled cells of a sheet, by row and then by column. Both count from 1.
type _Values = dict[int, dict[int, Any]]


def workbook_grids(path: Path, content: bytes) -> list[Grid]:
    """Reads the sheets of the workbook whose bytes are `content`."""
    try:
        parts = zipfile.ZipFile(io.BytesIO(content)).infolist()
        if sum(part.file_size for part in parts) > MAX_BYTES:
            raise too_large(path, f"{MAX_BYTES >> 20} MB when unpacked")
        return [_grid(path, title, values) for title, values in _visible_sheets(content)]
    except UserError:
        raise
    except Exception as error:  # openpyxl passes on whatever its XML and zip readers raise.
        raise UserError(f"{path} is not a readable xlsx workbook ({error}).") from None


def _visible_sheets(content: bytes) -> Iterator[tuple[str, _Values]]:
    from openpyxl.reader.excel import ExcelReader  # It is slow to import, and rarely needed.

    # In read-only mode a sheet costs what it holds. Formatting can stretch its nominal size to a million rows.
    reader = ExcelReader(io.BytesIO(content), read_only=True, data_only=True)
    reader.read()
    part_names = {sheet.name: relation.target for sheet, relation in reader.parser.find_sheets()}
    for sheet in reader.wb.worksheets:
        if sheet.sheet_state != "visible":
            continue
        sheet.reset_dimensions()
        values = _filled_cells(sheet.iter_rows(values_only=True))
        _repeat_merged_cells(values, reader.archive.read(part_names[sheet.title]))
        yield sheet.title, values


def _filled_cells(rows: Iterable[Iterable[Any]]) -> _Values:
    values = {}
    for number, cells in enumerate(rows, 1):
        filled = {column: cell for column, cell in enumerate(cells, 1) if cell is not None}
        if filled:
            values[number] = filled
    return values


def _repeat_merged_cells(values: _Values, sheet_xml: bytes) -> None:
    """Gives a name that spans several runs to each of them. A read-only sheet does not list its merged cells."""
    from openpyxl.utils import column_index_from_string

    numbers = list(values)
    for letters, top, bottom in _MERGED_DOWN.findall(sheet_xml):
        column = column_index_from_string(letters.decode())
        value = values.get(int(top), {}).get(column)
        if value is None:
            continue
        for number in numbers[bisect.bisect(numbers, int(top)) : bisect.bisect(numbers, int(bottom))]:
            values[number][column] = value


def _grid(path: Path, title: str, values: _Values) -> Grid:
    width = max((max(cells) for cells in values.values()), default=0)
    if width > MAX_COLUMNS:
        raise too_large(path, f"{MAX_COLUMNS:,} columns")
    columns = range(1, width + 1)
    rows = [Row(number, [cells.get(column) for column in columns]) for number, cells in values.items()]
    return Grid(f"the sheet '{title}'", rows)
