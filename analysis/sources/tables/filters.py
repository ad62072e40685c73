"""`--where`: comparisons of a column with a constant. Nothing is evaluated as code."""

import dataclasses
import math
import operator
import re
from collections.abc import Sequence

import pandas as pd

from analysis.sources.names import fold, listing, variant_name
from analysis.sources.run_table import BLANK
from analysis.sources.tables import numbers
from analysis.sources.tables.raw_table import Cell, RawTable, as_text
from attnres_jax.base.errors import UserError

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_COMPARISON = re.compile(
    r"""\s*(?P<column>`[^`]+`|"[^"]+"|'[^']+'|[^<>=!~`'"]+?)"""
    r"""\s*(?P<operator>[<>=!]=|!~|[<>=~])"""
    r"""\s*(?P<value>"[^"]*"|'[^']*'|[^\s<>=!'"()]+)"""
    r"""(?:\s+and\s|\s*$)"""
)


@dataclasses.dataclass(frozen=True)
class Filter:
    """One comparison that every row must pass. `~` asks whether a text contains the value."""

    column: str
    operator: str
    value: str
    is_quoted: bool

    def __str__(self) -> str:
        return f"{self.column} {self.operator} {repr(self.value) if self.is_quoted else self.value}"

    def matches(self, cells: Sequence[Cell], role: str = "flops") -> list[bool]:
        """Tests each cell: as a number where both sides are numbers, and otherwise as text in any letter case.

        `role` decides which suffixes a number may have. Those of FLOPs include all that counts have.
        """
        if self.operator in _ORDERINGS:
            return self._are_ordered(cells, role)
        if self.operator.endswith("~"):
            found = [fold(self.value) in fold(_text(cell)) for cell in cells]
        else:
            found = self._are_equal(cells, role)
        return [not is_found for is_found in found] if self.operator.startswith("!") else found

    def _are_ordered(self, cells: Sequence[Cell], role: str) -> list[bool]:
        limit = numbers.parse_or_nan(self.value, role)
        if math.isnan(limit):
            raise UserError(f"--where \"{self}\": {self.operator} needs a number, not '{self.value}'.")
        return [_ORDERINGS[self.operator](value, limit) for value in _numbers(cells, role)]

    def _are_equal(self, cells: Sequence[Cell], role: str) -> list[bool]:
        if self.value == "":
            return [_text(cell) == "" for cell in cells]
        if role in ("variant", "size") and self.value in cells:
            # A study may have both `gate` and `Gate`.
            return [cell == self.value for cell in cells]
        wanted_text = fold(variant_name(self.value))
        wanted_number = numbers.parse_or_nan(self.value, role)
        return [
            fold(variant_name(as_text(cell))) == wanted_text or math.isclose(number, wanted_number)
            for cell, number in zip(cells, _numbers(cells, role), strict=True)
        ]


def parse_filters(expressions: Sequence[str]) -> list[Filter]:
    """Parses expressions such as `loss < 3.44 and name ~ 'dclm'` into their comparisons."""
    filters = []
    for expression in expressions:
        rest = expression
        while True:
            comparison = _COMPARISON.match(rest)
            if comparison is None:
                raise UserError(
                    f'--where "{expression}" is not a comparison like "loss < 3.44", "dataset == \'c4\'" '
                    "or \"name ~ 'part'\"."
                )
            filters.append(_filter(comparison))
            rest = rest[comparison.end() :]
            if not rest:
                break
    return filters


def apply_filters(frame: pd.DataFrame, filters: Sequence[Filter], source: str) -> pd.DataFrame:
    """Returns the runs that pass every filter, or raises a `UserError` if none does or a column is not there."""
    for test in filters:
        column = fold(test.column)
        if column not in frame:
            raise UserError(f"--where: {source} has no '{test.column}'. It has: {listing(frame, 30)}.")
        cells = [math.nan if pd.isna(cell) else cell for cell in frame[column]]
        frame = frame.loc[test.matches(cells, column)]
        if frame.empty:
            raise UserError(f'{source}: no run passes --where "{test}".')
    return frame


def filter_table(table: RawTable, filters: Sequence[Filter]) -> None:
    """Does to a table's cells what `apply_filters` does to runs. The filters name its headers."""
    for test in filters:
        table.cells = table.cells.loc[test.matches(table[table.header(test.column, "--where")])]
        if table.cells.empty:
            raise UserError(f'{table.path}: no row passes --where "{test}".')


def _filter(comparison: re.Match[str]) -> Filter:
    value = comparison["value"]
    is_quoted = value[0] in "'\""
    column = comparison["column"].strip("`'\" ")
    return Filter(column, comparison["operator"], value[1:-1] if is_quoted else value, is_quoted)


def _text(cell: Cell) -> str:
    is_empty = cell == BLANK if isinstance(cell, str) else math.isnan(cell)
    return "" if is_empty else as_text(cell)


def _numbers(cells: Sequence[Cell], role: str) -> list[float]:
    mark = numbers.decimal_mark(cells) or "."
    return [numbers.parse_or_nan(cell, role, mark) for cell in cells]
