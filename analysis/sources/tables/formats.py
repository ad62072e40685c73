"""From a file to grids of cells. A file can offer several: one for each sheet, table or delimiter.

Workbooks are read with openpyxl. `pandas.read_excel` would lose the merged cells, and pad a sheet to its full size
before any limit could be checked.
"""

import bisect
import contextlib
import csv
import io
import math
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import charset_normalizer

from analysis.sources.tables.json_formats import json_grid
from analysis.sources.tables.raw_table import (
    MAX_BYTES,
    MAX_CELLS,
    MAX_ROWS,
    ROWS_OF_NOTES,
    CellGrid,
    check_shape,
    too_large,
)
from attnres_jax.base.errors import UserError

# What editors and spreadsheets save. With every encoding allowed, cp1252 is mistaken for its neighbours.
# Latin-1 takes the five bytes that cp1252 lacks, so that a title in another code page does not stop the table.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]
_ZIP_SIGNATURE = b"PK\x03\x04"
# Old Excel, Parquet, gzip and PDF.
_OTHER_SIGNATURES = (b"\xd0\xcf\x11\xe0", b"PAR1", b"\x1f\x8b", b"%PDF")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*[\[{])')
# Colour codes from a terminal, and the marks that files had before they were joined.
_PASTING_DEBRIS = re.compile(r"\x1b\[[\d;]*m|\ufeff|\x1a+\Z")
_FENCE = re.compile(r"^```\w*$", re.MULTILINE)
# The line under a Markdown table's header, such as |:--|--:|.
_RULE = re.compile(r"\s*+\|?(\s*:?-+:?\s*\|)+(\s*:?-+:?\s*)?")
_DELIMITERS = ",;\t|"
# Two spaces come first, since a header such as `val loss` may hold one.
_ALIGNING_GAPS = (r" {2,}", r"\s+")
# No name or number is longer, and finding the markup takes time by the square of the length.
_LONGEST_WITH_MARKUP = 2_000
# Some programs write an empty line or two after every row.
_MOST_LINES = 4 * MAX_ROWS


# Cells that are merged down one column, such as B4:B7.
_MERGED_DOWN = re.compile(rb"""mergeCell\s+ref=["']([A-Z]+)(\d+):\1(\d+)["']""")
_END_OF_ROW = re.compile(rb"</(?:\w+:)?row>")
_END_OF_VALUE = re.compile(rb"</(?:\w+:)?(?:v|is)>")
_LAST_ROW_OF_EXCEL = 2**20

# The filled cells of a sheet, by row and then by column. Both count from 1.
type _Values = dict[int, dict[int, Any]]


def read_grids(path: Path) -> Iterator[CellGrid]:
    """Yields each way to read the file as a grid. The content decides the format, since people misname files."""
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise too_large(path, f"{MAX_BYTES >> 20} MB")
    if content.startswith(_ZIP_SIGNATURE):
        yield from workbook_grids(path, content)
        return

    text = _text(path, content)
    unfenced = _FENCE.sub("", text)
    if path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(unfenced):
        yield json_grid(path, unfenced)
        return

    lines = text.rstrip("\n").split("\n", _MOST_LINES)
    if len(lines) > _MOST_LINES or sum(1 for line in lines if line.strip()) > MAX_ROWS + ROWS_OF_NOTES:
        raise too_large(path, f"{MAX_ROWS:,} rows")
    in_markdown = [*_pipe_tables(lines), *_code_blocks(path, lines)]
    yield from in_markdown or _delimited_grids(path, lines)


def _text(path: Path, content: bytes) -> str:
    # A table is no prose, so the best of the encodings is taken however odd the text looks in it.
    decoded = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=math.inf).best()
    if decoded is None or "\0" in str(decoded) or content.startswith(_OTHER_SIGNATURES):
        raise UserError(f"{path} is not a table that can be read. Save it as CSV, JSON or Markdown in UTF-8, or xlsx.")
    text = re.sub(r"\r\n?", "\n", str(decoded))
    text = _PASTING_DEBRIS.sub("", text)
    if not text.strip():
        raise UserError(f"{path} is empty.")
    return text


def _delimited_grids(path: Path, lines: list[str], first: int = 1, name: str = "") -> Iterator[CellGrid]:
    """Yields the lines split at each possible delimiter. Which one is right shows only in the header that results."""
    text = "\n".join(lines) + "\n"
    for delimiter in _DELIMITERS:
        if delimiter in text:
            yield CellGrid(_csv_rows(path, text, delimiter, first), name)
    for gap in _ALIGNING_GAPS:
        yield CellGrid({number: re.split(gap, line.strip()) for number, line in enumerate(lines, first)}, name)


def _csv_rows(path: Path, text: str, delimiter: str, first: int) -> dict[int, list[str]]:
    # pandas would pad the rows to one length, which hides a row that an unquoted delimiter has made too long.
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line_count = text.count("\n")
    rows = {}
    number = first
    try:
        for cells in reader:
            # The reader accepts a quotation mark that is never closed, and would swallow the rows below it.
            spans_to_the_end = number - first + 1 < reader.line_num == line_count
            if spans_to_the_end and cells[-1].endswith("\n"):
                raise csv.Error("a quoted value runs to the end of the file")
            rows[number] = cells
            number = first + reader.line_num
    except csv.Error as error:
        raise UserError(f"{path}, row {number}: {error}. Is a quotation mark left open?") from None
    return rows


def _code_blocks(path: Path, lines: list[str]) -> Iterator[CellGrid]:
    fences = [index for index, line in enumerate(lines) if _FENCE.match(line)]
    for opening, closing in zip(fences[::2], fences[1::2], strict=False):
        block = lines[opening + 1 : closing]
        if not any(map(_RULE.fullmatch, block)):
            with contextlib.suppress(UserError):  # It may hold code, with quotation marks of its own.
                yield from _delimited_grids(path, block, opening + 2, f"the block at line {opening + 1}")


def _pipe_tables(lines: list[str]) -> Iterator[CellGrid]:
    """Yields each Markdown table.

    A Markdown parser would end a table at a blank line. People set groups of runs apart in that way, so here a table
    goes on until a line of prose or the header of the next table.
    """
    headers = [index - 1 for index in range(1, len(lines)) if _RULE.fullmatch(lines[index])]
    for header, end in zip(headers, [*headers[1:], len(lines)], strict=False):
        rows = {header + 1: _pipe_cells(lines[header])}
        for index in range(header + 2, end):
            is_prose = lines[index].strip() != "" and "|" not in lines[index]
            if is_prose:
                break
            rows[index + 1] = _pipe_cells(lines[index])
        yield CellGrid(rows, f"the table at line {header + 1}")


def _pipe_cells(line: str) -> list[str]:
    cells = re.split(r"(?<!\\)\|", line.strip().removeprefix("|").removesuffix("|"))
    return [_without_markup(cell) for cell in cells]


def _without_markup(cell: str) -> str:
    """Removes links, HTML tags, emphasis around the whole cell, and escapes."""
    if len(cell) > _LONGEST_WITH_MARKUP:
        return cell
    cell = re.sub(r"\[([^\]]*)\]\([^)]*\)", r"\1", cell.strip())
    cell = re.sub(r"</?(b|i|u|em|strong|code)>", "", cell)
    while len(cell) > 2 and cell[0] == cell[-1] and cell[0] in "*_`$":
        cell = cell[1:-1]
    return re.sub(r"\\([|_*])", r"\1", cell)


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
