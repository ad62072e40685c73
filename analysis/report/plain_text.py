"""An analysis as plain text that fits a terminal: the answer first, then the tables."""

import io

import rich.box
import rich.console
import rich.table
from rich.cells import cell_len
from rich.text import Text

from analysis.compare.findings import Findings
from analysis.report.answer import Paragraph, answer, on_scores
from analysis.report.labels import DisplayNames, printable
from analysis.report.text_tables import Table, main_table, scores_table, tables
from analysis.report.warnings import notes_of

COLUMNS = 100
_INDENT = "  "
_COLUMN_GAP = 3
# A longer name goes on to a second line.
_WIDEST_NAME = 28


def render(findings: Findings, names: DisplayNames) -> str:
    """Returns the sentences, all tables and the notes, without the warnings."""
    paragraphs = [wrap(str(paragraph)) for paragraph in answer(findings, names)]
    notes = "\n".join(wrap(f"note: {note}") for note in notes_of(findings))
    return "\n\n".join(filter(None, [*paragraphs, *map(_render_table, tables(findings, names)), notes]))


def render_brief(findings: Findings, names: DisplayNames) -> str:
    """Returns the verdicts and one table, which fit a screen."""
    return _with_table(answer(findings, names, brief=True), main_table(findings, names))


def render_scores(findings: Findings, names: DisplayNames) -> str:
    """Returns what the further scores show, and names those that cannot be compared."""
    paragraphs = [*on_scores(findings, names), *(Paragraph("", fault) for fault in findings.scores.left_out)]
    return _with_table(paragraphs, scores_table(findings, names))


def _with_table(paragraphs: list[Paragraph], table: Table | None) -> str:
    text = "\n".join(wrap(str(paragraph)) for paragraph in paragraphs)
    return f"{text}\n\n{_render_table(table)}" if table else text


def wrap(text: str) -> str:
    """Breaks a paragraph into lines that fit, and indents all but the first."""
    lines = Text(printable(text)).wrap(_console(), COLUMNS - len(_INDENT), overflow="fold")
    return f"\n{_INDENT}".join(line.plain.rstrip() for line in lines)


def _render_table(table: Table) -> str:
    """Every cell is a `Text`, so that a user's name such as `[red]` is not read as markup."""
    widths = _column_widths(table)
    parts = []
    for columns in _split_columns(widths, table.keys):
        part = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for column in columns:
            part.add_column(Text(table.header[column]), overflow="fold", width=widths[column])
        for row in table.rows:
            part.add_row(*(Text(row[column]) for column in columns))
        console = _console()
        with console.capture() as captured:
            console.print(part)
        parts.append("\n".join(line.rstrip() for line in captured.get().splitlines()))
    return wrap(table.title) + "\n" + "\n\n".join(parts)


def _column_widths(table: Table) -> list[int]:
    """Names fold, in the header and in the key columns. Numbers stay on one line."""
    widths = []
    for column, heading in enumerate(table.header):
        widest_cell = max(cell_len(row[column]) for row in table.rows)
        if column < table.keys:
            widest_cell = min(widest_cell, _WIDEST_NAME)
        widths.append(max(widest_cell, min(cell_len(heading), _WIDEST_NAME)))
    return widths


def _split_columns(widths: list[int], keys: int) -> list[list[int]]:
    """Returns the columns of each part of a table that is too wide for one. Every part repeats the key columns."""
    parts = [list(range(keys))]
    for column in range(keys, len(widths)):
        used = sum(widths[taken] + _COLUMN_GAP for taken in parts[-1])
        if used + widths[column] > COLUMNS and len(parts[-1]) > keys:
            parts.append(list(range(keys)))
        parts[-1].append(column)
    return parts


def _console() -> rich.console.Console:
    return rich.console.Console(file=io.StringIO(), width=COLUMNS, color_system=None, force_jupyter=False)
