"""From a file's bytes to grids of text. A file can offer several: one per sheet, table or delimiter."""

import codecs
import csv
import io
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

from analysis.sources.tables.json_rows import json_grid
from analysis.sources.tables.sheet import MAX_COLUMNS, MAX_ROWS, Grid, Row, too_large
from attnres_jax.records import UserError

MAX_BYTES = 50 * 2**20
_MARKDOWN_RULE = re.compile(r"^\s*\|?(\s*:?-+:?\s*\|)+(\s*:?-+:?\s*)?$")
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_grids(path: Path) -> Iterator[Grid]:
    """The content decides the format, as people misname files."""
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise too_large(path, f"{MAX_BYTES >> 20} MB")
    if content.startswith(b"PK\x03\x04"):
        yield from _workbook_grids(path, content)
        return
    text = re.sub(r"\r\n?", "\n", _decode(path, content))
    # What copying from a terminal or a README leaves: colour codes and code fences.
    text = re.sub(r"\x1b\[[\d;]*m|^```\w*$", "", text, flags=re.MULTILINE)
    if not text.strip():
        raise UserError(f"{path} is empty.")
    is_named_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    if is_named_json or re.match(r'\s*(\{\s*"|\[\s*[\[{])', text):
        yield json_grid(path, text)
        return
    lines = text.split("\n")
    if sum(1 for line in lines if line.strip()) > MAX_ROWS + 100:
        raise too_large(path, f"{MAX_ROWS:,} rows")
    if any(_MARKDOWN_RULE.match(line) for line in lines if len(line) < 10_000):
        yield from _markdown_grids(lines)
    else:
        yield from _delimited_grids(path, text)


def _decode(path: Path, content: bytes) -> str:
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if content.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in content[:64]:
        encoding = "utf-16-be" if content[0] == 0 else "utf-16-le"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")  # What Excel on Windows calls CSV.
    if "\0" in text or content.startswith((b"\xd0\xcf\x11\xe0", b"PAR1", b"\x1f\x8b", b"%PDF")):
        raise UserError(f"{path} is not a table that can be read. Save it as CSV, JSON, Markdown or xlsx.")
    return text.replace("\ufeff", "").rstrip("\x1a")


def _delimited_grids(path: Path, text: str) -> Iterator[Grid]:
    text = text.rstrip("\n") + "\n"
    last_line = text.count("\n")
    for delimiter in (mark for mark in ",;\t|" if mark in text):
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows, line = [], 1
        try:
            for cells in reader:
                if cells and cells[-1].endswith("\n") and reader.line_num > max(line, last_line - 1):
                    raise csv.Error("a quoted value runs to the end of the file")
                rows.append(Row(line, cells))
                line = reader.line_num + 1
        except csv.Error as error:
            raise UserError(f"{path}, row {line}: {error}. Is a quotation mark left open?") from None
        yield Grid("", rows)
    for gap in (r" {2,}", r"\s+"):  # Columns aligned with spaces.
        yield Grid("", [Row(n, re.split(gap, line.strip())) for n, line in enumerate(text.split("\n"), 1)])


def _markdown_grids(lines: list[str]) -> Iterator[Grid]:
    def row(index: int) -> Row:
        cells = re.split(r"(?<!\\)\|", lines[index].strip().removeprefix("|").removesuffix("|"))
        return Row(index + 1, [_without_markup(cell) for cell in cells])

    for rule in (index for index, line in enumerate(lines) if index and _MARKDOWN_RULE.match(line)):
        end = next((i for i in range(rule, len(lines)) if lines[i].strip() and "|" not in lines[i]), len(lines))
        rules = [i for i in range(rule + 1, end) if _MARKDOWN_RULE.match(lines[i])]
        body = range(rule + 1, rules[0] - 1 if rules else end)
        yield Grid(f"the table at line {rule}", [row(rule - 1), *map(row, body)])


def _without_markup(cell: str) -> str:
    cell = re.sub(r"\[([^\]]*)\]\([^)]*\)", r"\1", cell.strip())
    cell = re.sub(r"</?(b|i|u|em|strong|code)>", "", cell)
    while match := re.fullmatch(r"([*_`$])(.+)\1", cell):
        cell = match[2]
    return re.sub(r"\\([|_*])", r"\1", cell)


def _workbook_grids(path: Path, content: bytes) -> Iterator[Grid]:
    import openpyxl  # Slow to import, and rarely needed.

    try:
        if sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist()) > MAX_BYTES:
            raise too_large(path, f"{MAX_BYTES >> 20} MB when unpacked")
        workbook = openpyxl.load_workbook(io.BytesIO(content), data_only=True)
    except UserError:
        raise
    except Exception as error:  # openpyxl passes on whatever its XML and zip readers raise.
        raise UserError(f"{path} is not a readable xlsx workbook ({error}).") from None
    for sheet in (sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"):
        # Only the cells that exist: formatting can stretch a sheet's nominal size to a million rows.
        values = {place: cell.value for place, cell in sheet._cells.items() if cell.value is not None}
        for merged in sheet.merged_cells.ranges:
            if merged.min_col == merged.max_col and (merged.min_row, merged.min_col) in values:
                values |= dict.fromkeys(merged.cells, values[merged.min_row, merged.min_col])
        width = max((column for _, column in values), default=0)
        if width > MAX_COLUMNS:
            raise too_large(path, f"{MAX_COLUMNS:,} columns")
        numbers = sorted({number for number, _ in values})
        rows = [Row(n, [values.get((n, column)) for column in range(1, width + 1)]) for n in numbers]
        yield Grid(f"the sheet '{sheet.title}'", rows)
