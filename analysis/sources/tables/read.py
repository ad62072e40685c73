"""From a table's file to `Runs`, with a row for each run and a column for each role."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from analysis.sources import names
from analysis.sources.runs import LossUnit, Runs
from analysis.sources.tables import labels, numbers, roles
from analysis.sources.tables.columns import NO_COLUMN, ColumnMap, Layout, assign, headers_by_role
from analysis.sources.tables.filters import Filter
from analysis.sources.tables.header import find_sheet
from analysis.sources.tables.limits import MAX_CELLS, too_large
from analysis.sources.tables.raw_table import FORMAT_COLUMN, Sheet, as_text
from analysis.sources.tables.settings import setting_text
from attnres_jax.base.errors import UserError

_ROLES_WITH_UNITS = (*roles.SCALE, "seconds")
# The columns that selecting adds to the runs, which a setting must not replace.
_RESERVED = (*roles.ROLES, "row", "cell", "origin")


@dataclasses.dataclass(frozen=True)
class TableOptions:
    """What the user has said about how to read a table."""

    columns: ColumnMap = dataclasses.field(default_factory=dict)
    """A header by role."""

    units: Mapping[str, str | float] = dataclasses.field(default_factory=dict)
    """A factor, or a name such as `GFLOPs`, by role."""

    perplexity: bool = False
    """Whether the loss is a perplexity."""

    filters: Sequence[Filter] = ()
    """Comparisons that every row must pass."""

    def names_a_role(self, test: Filter) -> bool:
        """Tells whether a filter is about a role, and so must wait until the values are read. Others name a header."""
        name = names.fold(test.column)
        given = headers_by_role(self.columns).get(name, [])
        if name in roles.PROGRESS:
            # Headers such as `run` are common, and may play another role.
            return len(given) > 0 and given != [NO_COLUMN]
        return name in roles.ROLES and given != [NO_COLUMN]


def read_table(path: Path, options: TableOptions) -> Runs:
    """Reads the runs of a table, and applies those filters that name a header."""
    given = headers_by_role(options.columns)
    factors = {role: _unit_factor(role, unit) for role, unit in options.units.items()}
    warnings: list[str] = []
    sheet = find_sheet(path, [header for headers in given.values() for header in headers], warnings)
    _filter_by_header(sheet, [test for test in options.filters if not options.names_a_role(test)])
    layout = assign(sheet, given, options.perplexity, warnings)

    reader = _NumberReader(sheet, _decimal_mark(sheet, layout, options.perplexity), factors)
    shared = _columns_by_role(reader, layout, warnings)
    settings = _setting_columns(reader, layout.settings)
    possible_settings = _setting_columns(reader, layout.possible_settings)
    shared |= settings | possible_settings
    if sheet.is_ours:
        shared = shared | _remaining_columns(sheet, [*shared, "loss", FORMAT_COLUMN])
    frame = _with_losses(pd.DataFrame(shared), reader, layout, options.perplexity)

    used = {**layout.headers, "loss": ", ".join(layout.losses.values())}
    provenance = {"source": str(path), "columns": "; ".join(f"{role} = {header}" for role, header in used.items())}
    return Runs(
        str(path),
        frame,
        warnings,
        provenance,
        settings=tuple(settings),
        possible_settings=tuple(possible_settings),
        loss_unit=_loss_unit(sheet, layout, options.perplexity),
        # A report's tables have the format's column too, but may hold anyone's runs.
        is_ours=sheet.is_ours and "folder" in sheet.columns,
    )


def read_measurements(path: Path, label_headers: Sequence[str], value_headers: Sequence[str]) -> pd.DataFrame:
    """Reads a table of ours whose columns have no roles. Each of the headers must be there."""
    wanted = [*label_headers, *value_headers]
    sheet = find_sheet(path, wanted, [])
    headers = {name: roles.find_header(name, sheet.columns) or "" for name in wanted}
    missing = [name for name in wanted if not headers[name]]
    if missing:
        raise UserError(f"{path} has no column {names.listing(missing)}.")

    reader = _NumberReader(sheet, None, {})
    columns: dict[str, Sequence[object]] = {}
    for name in label_headers:
        columns[name] = labels.read_labels(sheet.columns[headers[name]], name, sheet.is_ours)
    for name in value_headers:
        columns[name] = reader.read(headers[name], "loss", small=True)
    return pd.DataFrame(columns)


@dataclasses.dataclass(frozen=True)
class _NumberReader:
    """Reads a sheet's columns of numbers, with the file's decimal mark and the user's units by role."""

    sheet: Sheet
    mark: numbers.Mark | None
    factors: Mapping[str, float]

    def read(self, header: str, role: str, small: bool) -> list[float]:
        cells = self.sheet.columns[header]
        mark = numbers.decimal_mark(cells, small) or self.mark
        unit = self.factors.get(role) or roles.split_unit(header, role)[1]
        values = []
        for row, cell in zip(self.sheet.row_numbers, cells, strict=True):
            try:
                values.append(numbers.parse(cell, role, mark, unit, small))
            except ValueError as error:
                problem = f"'{as_text(cell)[:60]}' in the column '{header}' {error}."
                remedy = " Write it without grouping." if isinstance(error, numbers.AmbiguousError) else ""
                raise UserError(f"{self.sheet.path}, row {row}: {problem}{remedy}") from None
        return values


def _unit_factor(role: str, unit: str | float) -> float:
    if role not in _ROLES_WITH_UNITS:
        raise UserError(f"--unit: only params, tokens, flops and seconds take a unit, not '{role}'.")
    try:
        factor = numbers.unit_factor(str(unit), role) or float(unit)
    except ValueError:
        factor = math.nan
    if not 0 < factor < math.inf:
        raise UserError(f"--unit {role}={unit}: give a factor such as 1e6, or a name such as M, GFLOPs or hours.")
    return factor


def _filter_by_header(sheet: Sheet, filters: Sequence[Filter]) -> None:
    if not sheet.row_numbers:
        raise UserError(f"{sheet.path} has a header but no rows.")
    for test in filters:
        header = roles.find_header(test.column, sheet.columns)
        if header is None:
            raise UserError(f"--where: {sheet.path} has no column '{test.column}'. It has: {sheet.describe_headers()}.")
        sheet.keep(test.matches(sheet.columns[header]))
        if not sheet.row_numbers:
            raise UserError(f'{sheet.path}: no row passes --where "{test}".')


def _decimal_mark(sheet: Sheet, layout: Layout, perplexity: bool) -> numbers.Mark | None:
    """The losses are asked first: they are small, so their mark cannot be grouping digits."""
    losses = [cell for header in layout.losses.values() for cell in sheet.columns[header]]
    numeric_headers = [header for role, header in layout.headers.items() if role in roles.NUMERIC]
    others = [cell for header in numeric_headers for cell in sheet.columns[header]]
    return numbers.decimal_mark(losses, small=not perplexity) or numbers.decimal_mark(others)


def _columns_by_role(reader: _NumberReader, layout: Layout, warnings: list[str]) -> dict[str, Sequence[object]]:
    sheet = reader.sheet
    columns: dict[str, Sequence[object]] = {"row": sheet.row_numbers}
    for role, header in layout.headers.items():
        cells = sheet.columns[header]
        if role in roles.NUMERIC:
            columns[role] = reader.read(header, role, small=role == "lr")
        elif role == "step":
            columns[role] = labels.read_steps(cells, reader.mark)
        elif role == "status":
            columns[role] = labels.read_statuses(cells, header, warnings)
        else:
            columns[role] = labels.read_labels(cells, role, sheet.is_ours)
    return columns


def _setting_columns(reader: _NumberReader, headers: Sequence[str]) -> dict[str, Sequence[object]]:
    columns: dict[str, Sequence[object]] = {}
    for header in headers:
        name = f"{header} (setting)" if header in _RESERVED else header
        columns[name] = [setting_text(cell, reader.mark) for cell in reader.sheet.columns[header]]
    return columns


def _remaining_columns(sheet: Sheet, taken: Sequence[str]) -> dict[str, Sequence[object]]:
    """Passes on the rest of one of our tables as text, for `study_tables` to make sense of."""
    headers = [header for header in sheet.columns if header not in (*taken, *_RESERVED)]
    return {header: [as_text(cell) for cell in sheet.columns[header]] for header in headers}


def _with_losses(shared: pd.DataFrame, reader: _NumberReader, layout: Layout, perplexity: bool) -> pd.DataFrame:
    """Adds the loss. A wide table becomes a long one, with its rows repeated for each variant."""
    runs = len(shared) * len(layout.losses)
    if len(layout.losses) > 1 and runs * len(shared.columns) > MAX_CELLS:
        raise too_large(reader.sheet.path, f"{MAX_CELLS:,} cells, once each of its {runs:,} losses has a row")
    arms = []
    for variant, header in layout.losses.items():
        arm = shared.assign(loss=reader.read(header, "loss", small=not perplexity))
        if variant is not None:
            arm["variant"] = names.variant_name(variant)
        arms.append(arm)
    frame = pd.concat(arms, ignore_index=True)
    if not perplexity:
        return frame
    impossible = frame.row[frame.loss <= 1]
    if not impossible.empty:
        raise UserError(f"{reader.sheet.path}, row {impossible.iloc[0]}: a perplexity must be above 1.")
    return frame.assign(loss=np.log(frame.loss))


def _loss_unit(sheet: Sheet, layout: Layout, perplexity: bool) -> LossUnit:
    in_bits = [header for header in layout.losses.values() if roles.is_bits_per_byte(header)]
    if not in_bits:
        return LossUnit.NATS
    if perplexity:
        raise UserError(f"{sheet.path}: '{in_bits[0]}' holds bits per byte, not perplexities. Leave --perplexity out.")
    return LossUnit.BITS_PER_BYTE
