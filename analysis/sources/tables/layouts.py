"""Bringing somebody's table to a row for each run: without its notes and totals, and with a chart's lines stacked."""

import math
import re

import pandas as pd

from analysis.sources import names
from analysis.sources.tables import numbers, roles
from analysis.sources.tables.raw_table import RawTable, as_text

_SUMMARY_WORD = re.compile(r"(grand |sub)?totals?:?|sum|mean|average|avg|median")
# A word such as `mean` that heads this many complete rows in the variants' column is a variant's name.
_ROWS_OF_A_VARIANT = 3
# Weights & Biases saves each line of a chart as `RUN - METRIC`, with the ends of its band in two further columns.
_BAND = ("__MIN", "__MAX")
_SEED_IN_A_NAME = re.compile(r"[-_ ]seed[-_ =]?(\d+)", re.IGNORECASE)


def tidy(table: RawTable) -> None:
    """Changes the table's cells to those of its runs."""
    table.skip_notes(_is_note_or_total(table))
    lines = [header for header in table.headers if " - " in header and header + _BAND[0] in table.cells]
    if lines:
        table.cells = _stack_chart(table.cells, lines)


def as_data_frame(table: RawTable) -> pd.DataFrame:
    """Returns the tidied table for a user, with floats in each column whose filled cells are all plain numbers."""
    tidy(table)
    cells = table.cells.to_numpy().ravel()
    mark = numbers.decimal_mark(cells) or numbers.decimal_mark(cells, small=True)
    columns = {}
    for header in table.headers:
        own_mark = numbers.decimal_mark(table[header]) or mark
        values = [numbers.parse_or_nan(cell, "plain", own_mark) for cell in table[header]]
        is_numeric = sum(map(math.isnan, values)) == table[header].count("")
        columns[header] = values if is_numeric else [as_text(cell) for cell in table[header]]
    return pd.DataFrame(columns)


def _is_note_or_total(table: RawTable) -> pd.Series:
    cells = table.cells
    is_filled = cells != ""
    first = pd.Series([names.fold(next((cell for cell in row if cell != ""), "")) for row in cells.values], cells.index)
    is_total = first.map(_is_summary).astype(bool)
    if table.headers and roles.looks_like(table.headers[0], "variant"):
        counts = first[is_filled.all(axis=1)].value_counts()
        is_total &= ~first.isin(counts.index[counts >= _ROWS_OF_A_VARIANT])
    for header in roles.candidates(table.headers, "seed"):
        is_total |= cells[header].map(_is_summary).astype(bool)
    is_comment = first.map(lambda text: text.startswith("# ")).astype(bool)
    return is_total | is_comment | (is_filled.sum(axis=1) <= 1)


def _is_summary(cell: object) -> bool:
    return _SUMMARY_WORD.fullmatch(names.fold(cell)) is not None


def _stack_chart(cells: pd.DataFrame, lines: list[str]) -> pd.DataFrame:
    """A run named `NAME-seedN` is seed N of the variant NAME. Any other run is a variant of its own."""
    axis = cells.drop(columns=[line + end for line in lines for end in ("", *_BAND)], errors="ignore")
    metrics_by_run: dict[str, dict[str, pd.Series]] = {}
    for line in lines:
        run, _, metric = line.rpartition(" - ")
        if metric != "_step":
            metrics_by_run.setdefault(run, {})[metric] = cells[line]

    parts = []
    for run, metrics in metrics_by_run.items():
        seed = _SEED_IN_A_NAME.search(run)
        labels = {"run": run, "variant": _SEED_IN_A_NAME.sub("", run), "seed": seed[1] if seed else ""}
        is_logged = (pd.DataFrame(metrics) != "").any(axis=1)
        parts.append(axis.assign(**labels, **metrics)[is_logged])
    return pd.concat(parts or [cells]).astype(object).fillna("")
