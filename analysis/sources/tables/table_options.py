"""What the user has said about how to read a table."""

import math
from collections.abc import Mapping, Sequence

from analysis.sources.names import fold
from analysis.sources.tables import numbers, roles
from analysis.sources.tables.filters import Filter
from analysis.sources.tables.raw_table import RawTable, find_header
from attnres_jax.base.errors import UserError

# What `--column` says: a header by role. `loss` and `setting` take several.
type ColumnMap = Mapping[str, str | Sequence[str]]

# `--column setting=HEADER` declares a hyperparameter.
SETTING = "setting"
# `--column ROLE=none` says that no column plays the role.
_NO_COLUMN = "none"


class TableOptions:
    """The checked values of `--column`, `--unit`, `--perplexity` and `--where`."""

    def __init__(
        self,
        columns: ColumnMap | None = None,
        units: Mapping[str, str | float] | None = None,
        perplexity: bool = False,
        filters: Sequence[Filter] = (),
    ) -> None:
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
