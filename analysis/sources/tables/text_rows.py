"""Grids from text: delimited, aligned with spaces, or in Markdown."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from analysis.sources.tables.raw_table import Grid, Row
from attnres_jax.base.errors import UserError

_DELIMITERS = ",;\t|"
# Two spaces come first, since a header such as `val loss` may hold one.
_ALIGNING_GAPS = (r" {2,}", r"\s+")
# The line under a Markdown table's header, such as |:--|--:|.
_RULE = re.compile(r"\s*+\|?(\s*:?-+:?\s*\|)+(\s*:?-+:?\s*)?")
# No name or number is longer, and finding the markup takes time by the square of the length.
_LONGEST_WITH_MARKUP = 2_000


def delimited_grids(path: Path, text: str) -> Iterator[Grid]:
    """Yields the text split at each possible delimiter. Which one is right shows only in the header that results."""
    for delimiter in _DELIMITERS:
        if delimiter in text:
            yield Grid("", _csv_rows(path, text, delimiter))
    lines = list(enumerate(text.split("\n"), 1))
    for gap in _ALIGNING_GAPS:
        yield Grid("", [Row(number, re.split(gap, line.strip())) for number, line in lines])


def _csv_rows(path: Path, text: str, delimiter: str) -> list[Row]:
    text = text.rstrip("\n") + "\n"
    last_line = text.count("\n")
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = []
    first_line = 1
    try:
        for cells in reader:
            # The reader accepts a quotation mark that is never closed, and would swallow the rows below it.
            spans_to_the_end = first_line < reader.line_num == last_line
            if spans_to_the_end and cells[-1].endswith("\n"):
                raise csv.Error("a quoted value runs to the end of the file")
            rows.append(Row(first_line, cells))
            first_line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, row {first_line}: {error}. Is a quotation mark left open?") from None
    return rows


def is_markdown(lines: list[str]) -> bool:
    """Tells whether the text holds a Markdown table."""
    return any(_is_rule(line) for line in lines)


def markdown_grids(lines: list[str]) -> Iterator[Grid]:
    """Yields each table of a Markdown text.

    A Markdown parser would end a table at a blank line. People set groups of runs apart in that way, so here a table
    goes on until a line of prose or the header of the next table.
    """
    rules = [index for index in range(1, len(lines)) if _is_rule(lines[index])]
    headers = [rule - 1 for rule in rules]
    for header, end in zip(headers, [*headers[1:], len(lines)], strict=False):
        rows = [_markdown_row(lines, header)]
        for index in range(header + 2, end):
            is_prose = lines[index].strip() != "" and "|" not in lines[index]
            if is_prose:
                break
            rows.append(_markdown_row(lines, index))
        yield Grid(f"the table at line {header + 1}", rows)


def _is_rule(line: str) -> bool:
    return _RULE.fullmatch(line) is not None


def _markdown_row(lines: list[str], index: int) -> Row:
    line = lines[index].strip().removeprefix("|").removesuffix("|")
    cells = re.split(r"(?<!\\)\|", line)
    return Row(index + 1, [_without_markup(cell) for cell in cells])


def _without_markup(cell: str) -> str:
    """Removes links, HTML tags, emphasis around the whole cell, and escapes."""
    if len(cell) > _LONGEST_WITH_MARKUP:
        return cell
    cell = re.sub(r"\[([^\]]*)\]\([^)]*\)", r"\1", cell.strip())
    cell = re.sub(r"</?(b|i|u|em|strong|code)>", "", cell)
    while len(cell) > 2 and cell[0] == cell[-1] and cell[0] in "*_`$":
        cell = cell[1:-1]
    return re.sub(r"\\([|_*])", r"\1", cell)
