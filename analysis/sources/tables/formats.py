"""From a file to grids of cells. A file can offer several: one for each sheet, table or delimiter."""

import contextlib
import csv
import io
import math
import re
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from analysis.sources.tables.json_formats import json_grid
from analysis.sources.tables.raw_table import CellGrid
from analysis.sources.tables.size_limits import MAX_BYTES, MAX_ROWS, ROWS_OF_NOTES, too_large
from analysis.sources.tables.workbook import workbook_grids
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
