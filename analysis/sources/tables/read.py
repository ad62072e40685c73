"""From a file to tidy rows, one per run."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from analysis.sources import names
from analysis.sources.runs import Runs
from analysis.sources.tables import numbers, roles
from analysis.sources.tables.columns import ColumnMap, Layout, assign
from analysis.sources.tables.files import read_grids
from analysis.sources.tables.filters import Filter
from analysis.sources.tables.sheet import Cell, Grid, Sheet, as_text, header_of, make_sheet
from attnres_jax import records
from attnres_jax.records import UserError

_HEADER_SEARCH_ROWS = 50
_UNFINISHED = ("diverged", "failed", "crashed", "killed", "running", "pending", "preempted", "missing")


def read_table(
    path: Path, columns: ColumnMap, units: Mapping[str, str | float], filters: list[Filter], perplexity: bool
) -> tuple[Runs, list[Filter]]:
    """The table's runs, and the filters that are left to apply because they name a role."""
    for role in columns.keys() - set(roles.ROLES):
        raise UserError(f"--column: unknown role '{role}'. The roles are: {', '.join(roles.ROLES)}.")
    factors = {role: _unit(role, unit) for role, unit in units.items()}
    sheet, warnings = _find_sheet(path, columns)
    _check_own_format(sheet)
    by_role = [test for test in filters if names.fold(test.column) in roles.ROLES]
    for test in (test for test in filters if test not in by_role):
        header = roles.find_header(test.column, list(sheet.columns))
        if header is None:
            raise UserError(
                f"--where: {path} has no column '{test.column}'. It has: {names.listing(sheet.columns, 30)}."
            )
        sheet.keep(test.matches(sheet.columns[header]))
    if not sheet.row_numbers:
        raise UserError(f"{path}: no row passes the filters." if filters else f"{path} has a header but no rows.")
    layout = assign(sheet, columns, perplexity)
    frame = _tidy(sheet, layout, factors, perplexity)
    if sheet.skipped:
        warnings.append(f"Skipped rows that hold a note or a total: {names.listing(sheet.skipped)}.")
    used = {**layout.headers, "loss": ", ".join(layout.losses.values())}
    provenance = {"source": str(path), "columns": "; ".join(f"{role} = {header}" for role, header in used.items())}
    return Runs(str(path), frame, [*warnings, *layout.warnings], provenance), by_role


def read_numbers(path: Path, labels: Sequence[str], values: Sequence[str]) -> pd.DataFrame:
    """A table of ours whose columns have no roles. Each of the headers must be there."""
    sheet, _ = _find_sheet(path, {"variant": [*labels, *values]})
    _check_own_format(sheet)
    headers = {name: roles.find_header(name, list(sheet.columns)) or "" for name in (*labels, *values)}
    if missing := [name for name, header in headers.items() if not header]:
        raise UserError(f"{path} has no column {names.listing(missing)}.")
    mark = numbers.decimal_mark([cell for name in values for cell in sheet.columns[headers[name]]], small=True)
    columns: dict[str, Sequence[object]] = {name: _labels(sheet.columns[headers[name]], name) for name in labels}
    return pd.DataFrame(
        columns | {name: _numbers(sheet, headers[name], "loss", mark, 1, small=True) for name in values}
    )


def _unit(role: str, unit: str | float) -> float:
    if role not in ("params", "tokens", "flops", "seconds"):
        raise UserError(f"--unit: only params, tokens, flops and seconds take a unit, not '{role}'.")
    try:
        factor = numbers.unit_factor(str(unit), role) or float(unit)
    except ValueError:
        factor = math.nan
    if not 0 < factor < math.inf:
        raise UserError(f"--unit {role}={unit}: give a factor such as 1e6, or a name such as M, GFLOPs or hours.")
    return factor


def _find_sheet(path: Path, columns: ColumnMap) -> tuple[Sheet, list[str]]:
    """The header is the row that names the most roles. That also settles the delimiter."""
    given = [name for value in columns.values() for name in ([value] if isinstance(value, str) else value)]

    def score(header: list[str]) -> int:
        if len(header) < 2:
            return 0
        scale = [role for role in ("params", "tokens", "flops", "size") if roles.candidates(header, role)]
        named = sum(roles.find_header(name, header) is not None for name in given)
        has_loss = any(
            roles.looks_like(name, "loss") or roles.looks_like(name, "perplexity") or name in names.BASELINES
            for name in map(names.variant_name, header)
        )
        return len(scale) + 4 * named + 4 * has_loss * bool(scale or named)

    found: list[tuple[int, Grid, int]] = []
    for grid in read_grids(path):
        filled = [index for index, row in enumerate(grid.rows) if any(cell not in ("", None) for cell in row.cells)]
        scores = {index: score(header_of(grid.rows[index])) for index in filled[:_HEADER_SEARCH_ROWS]}
        if scores:
            # A title can name roles too, but then the rows below it are wider or narrower.
            width = len(grid.rows[filled[len(filled) // 2]].cells)
            scores = {i: 2 * value + (len(grid.rows[i].cells) == width > 1) for i, value in scores.items()}
            best = max(scores, key=scores.__getitem__)
            found.append((scores[best], grid, best))
        if found and found[-1][0] > 10 and found[-1][0] % 2 and not grid.name:
            break  # A full header over rows of its width: no other delimiter can do better.
    if not found:
        raise UserError(f"{path} holds no table.")
    top, grid, index = max(found, key=lambda entry: entry[0])
    others = [other.name for value, other, _ in found if other.name and other is not grid and value >= min(top, 10)]
    warnings = [f"Read {grid.name}, and ignored {names.listing(others)}."] if others else []
    return make_sheet(path, grid, index), warnings


def _check_own_format(sheet: Sheet) -> None:
    for version in set(sheet.columns.get("attnres_format", [])):
        if as_text(version).isdigit():
            records.check_format({"format": int(as_text(version))}, sheet.path)


def _tidy(sheet: Sheet, layout: Layout, factors: Mapping[str, float], perplexity: bool) -> pd.DataFrame:
    loss_cells = [cell for header in layout.losses.values() for cell in sheet.columns[header]]
    other_cells = [cell for role, h in layout.headers.items() if role in roles.NUMERIC for cell in sheet.columns[h]]
    mark = numbers.decimal_mark(loss_cells, small=not perplexity) or numbers.decimal_mark(other_cells)

    def column(role: str, header: str) -> list[float]:
        unit = factors.get(role) or roles.split_unit(header, role)[1]
        return _numbers(sheet, header, role, mark, unit, small=role == "lr" or (role == "loss" and not perplexity))

    shared = pd.DataFrame({"row": sheet.row_numbers})
    for role, header in layout.headers.items():
        shared[role] = column(role, header) if role in roles.NUMERIC else _labels(sheet.columns[header], role)
    parts = []
    for variant, header in layout.losses.items():
        part = shared.assign(loss=column("loss", header))
        parts.append(part if variant is None else part.assign(variant=names.variant_name(variant)))
    frame = pd.concat(parts, ignore_index=True)
    if perplexity:
        for row in frame.row[frame.loss <= 1]:
            raise UserError(f"{sheet.path}, row {row}: a perplexity must be above 1.")
        frame["loss"] = np.log(frame.loss)
    if "status" in frame:
        frame["status"] = [status if status in _UNFINISHED else "finished" for status in frame.status.map(names.fold)]
    return frame


def _numbers(
    sheet: Sheet, header: str, role: str, file_mark: numbers.Mark | None, unit: float, small: bool
) -> list[float]:
    cells = sheet.columns[header]
    mark = numbers.decimal_mark(cells, small) or file_mark
    values = []
    for index, cell in enumerate(cells):
        try:
            values.append(numbers.parse(cell, role, mark, unit, small))
        except ValueError as error:
            fix = " Write it without grouping." if isinstance(error, numbers.AmbiguousError) else ""
            raise sheet.error(index, f"'{as_text(cell)[:60]}' in the column '{header}' {error}.{fix}") from None
    return values


def _labels(cells: Sequence[Cell], role: str) -> list[str]:
    """Spellings that differ in letter case or closing punctuation alone become the first of them."""
    spellings: dict[str, str] = {}
    labels = []
    for cell in cells:
        text = as_text(cell)
        if role == "variant":
            text = names.variant_name(text.rstrip(".,;") or text)
        elif role in ("seed", "warmup"):
            try:
                text = as_text(numbers.parse(cell, role, "."))
            except ValueError:
                text = names.fold(text)
        labels.append(spellings.setdefault(names.fold(text), "" if text == "nan" else text))
    return labels
