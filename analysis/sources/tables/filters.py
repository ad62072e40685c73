"""`--where`: comparisons of a column with a constant. Nothing is evaluated as code."""

import dataclasses
import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from analysis.sources.names import fold, variant_name
from analysis.sources.tables import numbers
from analysis.sources.tables.sheet import Cell, as_text
from attnres_jax.records import UserError

_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
}
_COMPARISON = re.compile(
    r"""\s*(?P<column>`[^`]+`|"[^"]+"|'[^']+'|[^<>=!`'"]+?)\s*(?P<operator>[<>=!]=|[<>=])\s*"""
    r"""(?P<value>"[^"]*"|'[^']*'|[^\s<>=!'"()]+)(?:\s+and\s|\s*$)"""
)


@dataclasses.dataclass(frozen=True)
class Filter:
    column: str
    operator: str
    value: str
    is_quoted: bool

    def __str__(self) -> str:
        return f"{self.column} {self.operator} {repr(self.value) if self.is_quoted else self.value}"

    def matches(self, cells: Iterable[Cell], role: str = "flops") -> list[bool]:
        """Compares numbers where both sides are numbers, and otherwise text in any letter case."""
        cells = list(cells)
        compare, mark = _OPERATORS[self.operator], numbers.decimal_mark(cells) or "."
        wanted = _number(self.value, role, ".")
        if compare not in (operator.eq, operator.ne):
            if math.isnan(wanted):
                raise UserError(f"--where \"{self}\": {self.operator} needs a number, not '{self.value}'.")
            return [compare(_number(cell, role, mark), wanted) for cell in cells]
        text = fold(variant_name(self.value))
        same = (
            fold(variant_name(as_text(cell))) == text or math.isclose(_number(cell, role, mark), wanted)
            for cell in cells
        )
        return [compare(is_same, True) for is_same in same]


def parse_filters(expressions: Sequence[str]) -> list[Filter]:
    filters = []
    for expression in expressions:
        position = 0
        while position < len(expression) or not position:
            match = _COMPARISON.match(expression, position)
            if match is None:
                raise UserError(
                    f'--where "{expression}" is not a comparison like "loss < 3.44" or "dataset == \'c4\'".'
                )
            value = match["value"]
            is_quoted = value[0] in "'\""
            column = match["column"].strip("`'\" ")
            filters.append(Filter(column, match["operator"], value[1:-1] if is_quoted else value, is_quoted))
            position = match.end()
    return filters


def _number(cell: Cell, role: str, mark: numbers.Mark) -> float:
    try:
        return numbers.parse(cell, role, mark)
    except ValueError:
        return math.nan
