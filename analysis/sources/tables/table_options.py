"""What the user has said about how to read a table. `--where` compares with constants, and evaluates no code."""

import dataclasses
import math
import operator
import re
from collections.abc import Mapping, Sequence

import pandas as pd

from analysis.sources.names import fold, listing, variant_name
from analysis.sources.run_table import BLANK
from analysis.sources.tables import numbers, roles
from analysis.sources.tables.raw_table import Cell, RawTable, as_text, find_header
from attnres_jax.base.errors import UserError

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_COMPARISON = re.compile(
    r"""\s*(?P<column>`[^`]+`|"[^"]+"|'[^']+'|[^<>=!~`'"]+?)"""
    r"""\s*(?P<operator>[<>=!]=|!~|[<>=~])"""
    r"""\s*(?P<value>"[^"]*"|'[^']*'|[^\s<>=!'"()]+)"""
    r"""(?:\s+and\s|\s*$)"""
)
# What `--column` says: a header by role. `loss` and `setting` take several.
type ColumnMap = Mapping[str, str | Sequence[str]]

# `--column setting=HEADER` declares a hyperparameter.
SETTING = "setting"
# `--column ROLE=none` says that no column plays the role.
_NO_COLUMN = "none"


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
            raise _none_passes(source, test, cells)
    return frame


def filter_table(table: RawTable, filters: Sequence[Filter]) -> None:
    """Does to a table's cells what `apply_filters` does to runs. The filters name its headers."""
    for test in filters:
        cells = table[table.header(test.column, "--where")]
        table.cells = table.cells.loc[test.matches(cells)]
        if table.cells.empty:
            raise _none_passes(str(table.path), test, cells)


def _none_passes(source: str, test: Filter, cells: Sequence[object]) -> UserError:
    values = dict.fromkeys(str(cell) for cell in cells)
    return UserError(f'{source}: no run passes --where "{test}". The values there are: {listing(values)}.')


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


class TableOptions:
    """The checked values of `--column`, `--unit`, `--perplexity`, `--where` and `--higher-is-better`."""

    def __init__(
        self,
        columns: ColumnMap | None = None,
        units: Mapping[str, str | float] | None = None,
        perplexity: bool = False,
        filters: Sequence[Filter] = (),
        higher_is_better: bool = False,
    ) -> None:
        if perplexity and higher_is_better:
            raise UserError("--higher-is-better cannot go with --perplexity, of which less is better.")
        self.higher_is_better = higher_is_better
        self.columns = {role: [one] if isinstance(one, str) else list(one) for role, one in (columns or {}).items()}
        known = (*roles.ROLES, SETTING)
        for role in self.columns:
            if role not in known:
                raise UserError(f"--column: unknown role '{role}'. The roles are: {', '.join(known)}.")
        self.factors = {role: _unit_factor(role, unit) for role, unit in (units or {}).items()}
        self.perplexity = perplexity
        # A filter on a role must wait until the values are read.
        self.role_filters = [test for test in filters if self._is_a_role(fold(test.column))]
        self.header_filters = [test for test in filters if test not in self.role_filters]

    def headers_in(self, table: RawTable) -> dict[str, list[str]]:
        """Returns the table's own spelling of the headers that were named, and none for a role that was set to none."""
        found = {}
        for role, wanted in self.columns.items():
            named = [name for name in wanted if fold(name) != _NO_COLUMN or find_header(name, table.headers)]
            found[role] = [table.header(name, "--column") for name in named]
        return found

    def _is_a_role(self, name: str) -> bool:
        if name in self.columns:
            return name != SETTING and self.columns[name] != [_NO_COLUMN]
        # Headers such as `run` are common, and may play another role.
        return name in roles.ROLES and name not in roles.PROGRESS


def _unit_factor(role: str, unit: str | float) -> float:
    if role not in (*roles.SCALE, "seconds", "loss"):
        raise UserError(f"--unit: only params, tokens, flops, seconds and loss take a unit, not '{role}'.")
    try:
        factor = numbers.unit_factor(str(unit), role) or float(unit)
    except ValueError:
        factor = math.nan
    if not 0 < factor < math.inf:
        raise UserError(f"--unit {role}={unit}: give a factor such as 1e6, or a name such as M, GFLOPs or hours.")
    return factor
