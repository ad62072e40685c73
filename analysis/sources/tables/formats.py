"""From a file to grids of cells. A file can offer several: one for each sheet, table or delimiter."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from analysis.sources.tables.json_formats import json_grid
from analysis.sources.tables.limits import MAX_BYTES, MAX_ROWS, ROWS_OF_NOTES, too_large
from analysis.sources.tables.raw_table import Grid
from analysis.sources.tables.text_rows import delimited_grids, is_markdown, markdown_grids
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
# Colour codes from a terminal, code fences from a README, and the marks that files had before they were joined.
_PASTING_DEBRIS = re.compile(r"\x1b\[[\d;]*m|^```\w*$|\ufeff|\x1a+\Z", re.MULTILINE)
# Some programs write an empty line or two after every row.
_MOST_LINES = 4 * MAX_ROWS


def read_grids(path: Path) -> Iterator[Grid]:
    """Yields each way to read the file as a grid. The content decides the format, since people misname files."""
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise too_large(path, f"{MAX_BYTES >> 20} MB")
    if content.startswith(_ZIP_SIGNATURE):
        yield from workbook_grids(path, content)
        return

    text = _text(path, content)
    if path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(text):
        yield json_grid(path, text)
        return

    text = text.rstrip("\n")
    lines = text.split("\n", _MOST_LINES)
    if len(lines) > _MOST_LINES or sum(1 for line in lines if line.strip()) > MAX_ROWS + ROWS_OF_NOTES:
        raise too_large(path, f"{MAX_ROWS:,} rows")
    if is_markdown(lines):
        yield from markdown_grids(lines)
    else:
        yield from delimited_grids(path, text)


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
