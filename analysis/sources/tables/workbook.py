"""Grids from an xlsx workbook, one for each visible sheet.

`pandas.read_excel` would lose the merged cells, and pad a sheet to its full size before any limit could be checked.
"""

import bisect
import io
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from analysis.sources.tables.raw_table import CellGrid
from analysis.sources.tables.size_limits import MAX_BYTES, MAX_CELLS, MAX_ROWS, ROWS_OF_NOTES, check_shape, too_large
from attnres_jax.base.errors import UserError

# Cells that are merged down one column, such as B4:B7.
_MERGED_DOWN = re.compile(rb"""mergeCell\s+ref=["']([A-Z]+)(\d+):\1(\d+)["']""")
_END_OF_ROW = re.compile(rb"</(?:\w+:)?row>")
_END_OF_VALUE = re.compile(rb"</(?:\w+:)?(?:v|is)>")
_LAST_ROW_OF_EXCEL = 2**20

# The filled cells of a sheet, by row and then by column. Both count from 1.
type _Values = dict[int, dict[int, Any]]


def workbook_grids(path: Path, content: bytes) -> list[CellGrid]:
    """Reads the sheets, once it is known that they unpack to no more than a file may hold."""
    try:
        parts = zipfile.ZipFile(io.BytesIO(content)).infolist()
        if sum(part.file_size for part in parts) > MAX_BYTES:
            raise too_large(path, f"{MAX_BYTES >> 20} MB when unpacked")
        return list(_visible_sheets(path, content))
    except UserError:
        raise
    except Exception as error:  # openpyxl passes on whatever its XML and zip readers raise.
        raise UserError(f"{path} is not a readable xlsx workbook ({error}).") from None


def _visible_sheets(path: Path, content: bytes) -> Iterator[CellGrid]:
    from openpyxl.reader.excel import ExcelReader  # It is slow to import, and rarely needed.

    # In read-only mode a sheet costs what it holds. Formatting can stretch its nominal size to a million rows.
    reader = ExcelReader(io.BytesIO(content), read_only=True, data_only=True)
    reader.read()
    part_names = {sheet.name: relation.target for sheet, relation in reader.parser.find_sheets()}
    for sheet in reader.wb.worksheets:
        if sheet.sheet_state != "visible":
            continue
        sheet.reset_dimensions()
        sheet_xml = reader.archive.read(part_names[sheet.title])
        # Parsing is slow, so the rows are counted first. A sheet that is too long matters only if it is the table.
        filled_rows = sum(1 for row in _END_OF_ROW.split(sheet_xml) if _END_OF_VALUE.search(row))
        is_too_long = filled_rows > MAX_ROWS + ROWS_OF_NOTES
        values = _filled_cells(path, sheet.iter_rows(values_only=True), ROWS_OF_NOTES if is_too_long else MAX_CELLS)
        _repeat_merged_cells(values, sheet_xml)
        unread_rows = filled_rows - len(values) if is_too_long else 0
        yield CellGrid(_rows(path, values), f"the sheet '{sheet.title}'", unread_rows)


def _filled_cells(path: Path, rows: Iterable[Sequence[Any]], most_rows: int) -> _Values:
    values: _Values = {}
    cells_seen = 0
    for number, cells in enumerate(rows, 1):
        if len(values) == most_rows:
            break
        cells_seen += len(cells)
        if cells_seen > MAX_CELLS:
            raise too_large(path, f"{MAX_CELLS:,} cells, counting those that are only formatted")
        if number > _LAST_ROW_OF_EXCEL:
            raise too_large(path, f"{MAX_ROWS:,} rows")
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


def _rows(path: Path, values: _Values) -> dict[int, list[Any]]:
    width = max((max(cells) for cells in values.values()), default=0)
    check_shape(path, len(values) - ROWS_OF_NOTES, width)
    columns = range(1, width + 1)
    return {number: [cells.get(column) for column in columns] for number, cells in values.items()}
