"""Judging a column by its values, where its header leaves a doubt."""

import math
import re
from collections.abc import Sequence

from analysis.sources import names
from analysis.sources.tables import numbers, roles
from analysis.sources.tables.raw_table import Sheet
from attnres_jax.base.errors import UserError

_SAMPLED_ROWS = 1000
_LONGEST_WITH_A_NOTE = 1000
_TRAILING_NOTE = re.compile(r"(?<=\S) ?[(\[].*[)\]]$")


def sample(sheet: Sheet, header: str, role: str) -> list[float]:
    """Returns the finite numbers at the top of a column, read as `role`, or nothing if it is mostly text."""
    _, unit = roles.split_unit(header, role)
    cells = [cell for cell in sheet.columns[header][:_SAMPLED_ROWS] if cell != ""]
    values = []
    for cell in cells:
        # A note in words does not hide what the column is. Reading the column then names the cell.
        bare = _TRAILING_NOTE.sub("", cell[:_LONGEST_WITH_A_NOTE]) if isinstance(cell, str) else cell
        try:
            values.append(numbers.parse(bare, role, ".", unit, small=role == "loss"))
        except ValueError:
            continue
    if 2 * len(values) <= len(cells):
        return []
    return [value for value in values if math.isfinite(value)]


def without_copies(sheet: Sheet, headers: Sequence[str]) -> list[str]:
    """Keeps the first of any columns that have the same content, since choosing among them changes nothing."""
    first_with_content: dict[tuple[object, ...], str] = {}
    for header in headers:
        first_with_content.setdefault(tuple(sheet.columns[header]), header)
    return list(first_with_content.values())


def tie(sheet: Sheet, role: str, headers: Sequence[str]) -> UserError:
    """Returns the refusal of a table in which several columns could play `role`."""
    return UserError(
        f"{sheet.path}: {role} could be any of the columns {names.listing(map(repr, headers))}. "
        f"Choose with --column '{role}={headers[0]}'."
    )
