"""Finding the table in a file: its grid, and its header row."""

import collections
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from analysis.sources import names
from analysis.sources.tables import roles
from analysis.sources.tables.formats import read_grids
from analysis.sources.tables.raw_table import (
    FORMAT_COLUMN,
    MAX_COLUMNS,
    ROWS_OF_NOTES,
    Cell,
    CellGrid,
    RawTable,
    as_text,
    check_shape,
    clean,
    find_header,
)
from attnres_jax.base.errors import UserError
from attnres_jax.records.files import check_format

_ROWS_TO_SEARCH = 50
# Judging a cell as a header is slow, so fewer rows of a very wide table are searched.
_CELLS_TO_SEARCH = 10_000
# A loss beside a measure of scale, or a column that the user named, outweighs any number of weaker signs.
_STRONG_SIGN = 4
# The evidence of a header with a loss and one measure of scale.
_FULL_HEADER = _STRONG_SIGN + 1
# That of the column which only our own tables have.
_CERTAIN = 1000


class _Candidate(NamedTuple):
    """The row of a grid that looks most like a header."""

    grid: CellGrid
    number: int
    evidence: int
    fits_the_rows: bool

    named: int
    """How many of the headers that the user named it has."""

    @property
    def merit(self) -> tuple[int, bool]:
        # A title can name roles too, but then the rows below it are wider or narrower.
        return self.evidence, self.fits_the_rows


def find_table(path: Path, expected: Sequence[str] = ()) -> RawTable:
    """Reads the table whose header names the most roles and `expected` headers. That also settles the delimiter."""
    candidates = []
    for grid in read_grids(path):
        candidate = _best_row(grid, expected)
        if candidate is None:
            continue
        candidates.append(candidate)
        if not grid.name and candidate.evidence >= _FULL_HEADER and candidate.fits_the_rows:
            break  # No other delimiter can do better.
    if not candidates:
        raise UserError(f"{path} holds no table.")

    best = max(candidates, key=lambda candidate: candidate.merit)
    others = [other for other in candidates if other.grid.name != best.grid.name]
    rivals = {other.grid.name: None for other in others if _is_rival(other, best)}
    if rivals:
        raise UserError(
            f"{path} holds several tables of runs: {best.grid.name}, and {names.listing(rivals)}. Save the one that "
            "you mean in a file of its own, or name a header that only it has with --column ROLE=HEADER."
        )
    table = _table_under(path, best)
    ignored = {other.grid.name: None for other in others if other.evidence >= min(best.evidence, _FULL_HEADER)}
    if ignored:
        table.warnings.append(f"Read {best.grid.name}, and ignored {names.listing(ignored)}.")
    _check_version(table)
    return table


def _is_rival(other: _Candidate, best: _Candidate) -> bool:
    """More columns do not make a table the one that the user means. Naming a header does, and so does our format."""
    if other.merit == best.merit:
        return best.evidence > 0
    return best.evidence != _CERTAIN and other.evidence >= _FULL_HEADER and other.named >= best.named


def _best_row(grid: CellGrid, expected: Sequence[str]) -> _Candidate | None:
    filled = [number for number, cells in grid.rows.items() if _has_content(cells)]
    if not filled:
        return None
    usual_width = len(grid.rows[filled[len(filled) // 2]])
    candidates = []
    searched_cells = 0
    for number in filled[:_ROWS_TO_SEARCH]:
        header = _as_header(grid.rows[number][:MAX_COLUMNS])
        fits_the_rows = len(grid.rows[number]) == usual_width > 1
        named = sum(1 for name in expected if find_header(name, header) is not None)
        candidates.append(_Candidate(grid, number, _evidence(header, named), fits_the_rows, named))
        searched_cells += len(set(header))
        if searched_cells > _CELLS_TO_SEARCH or candidates[-1].evidence == _CERTAIN:
            break
    return max(candidates, key=lambda candidate: candidate.merit)


def _has_content(cells: list[Any]) -> bool:
    return cells.count("") + cells.count(None) < len(cells)


def _evidence(header: list[str], named: int) -> int:
    if len(header) < 2:
        return 0
    if find_header(FORMAT_COLUMN, header):
        return _CERTAIN
    scales = sum(1 for role in (*roles.SCALE, "size") if roles.candidates(header, role))
    evidence = scales + _STRONG_SIGN * named
    if not any(_could_head_a_loss(name) for name in header):
        return evidence
    if evidence > 0:
        return evidence + _STRONG_SIGN
    # A comparison at one size may have no measure of scale at all.
    has_labels = any(roles.candidates(header, role) for role in ("variant", "seed", "step", "variant or name"))
    return 1 if has_labels else 0


def _could_head_a_loss(header: str) -> bool:
    is_baseline = names.variant_name(header) in names.BASELINES
    return is_baseline or roles.looks_like(header, "loss") or roles.looks_like(header, "perplexity")


def _as_header(cells: list[Any]) -> list[str]:
    first, *others = (as_text(clean(cell)) for cell in cells)
    # NumPy writes its header as a comment.
    return [first.removeprefix("# "), *others]


def _table_under(path: Path, candidate: _Candidate) -> RawTable:
    grid = candidate.grid
    header = _as_header(grid.rows[candidate.number])
    numbers = [number for number, cells in grid.rows.items() if number > candidate.number and _has_content(cells)]
    check_shape(path, len(numbers) + grid.unread_rows - ROWS_OF_NOTES, len(header))

    body: dict[int, list[Cell]] = {}
    for number in numbers:
        cells = [clean(cell) for cell in grid.rows[number]]
        is_rule = all(isinstance(cell, str) and not cell.strip("-=") for cell in cells)
        if is_rule or _repeats_header(cells, header):
            continue
        if _has_content(cells[len(header) :]) and not as_text(cells[0]).startswith("# "):
            raise UserError(
                f"{path}, row {number}: {len(cells)} cells under a header of {len(header)}. "
                "Put quotation marks around values that contain the delimiter."
            )
        body[number] = cells
    check_shape(path, len(body), len(header))
    return RawTable(path, pd.DataFrame(_columns(header, body.values()), index=list(body), dtype=object), [])


def _repeats_header(cells: list[Cell], header: list[str]) -> bool:
    """Files that were joined end to end keep the header of each."""
    if len(cells) != len(header):
        return False
    return all(names.fold(cell) == names.fold(name) for cell, name in zip(cells, header, strict=True))


def _columns(header: list[str], rows: Collection[list[Cell]]) -> dict[str, list[Cell]]:
    columns: dict[str, list[Cell]] = {}
    for index, name in enumerate(header):
        if not name:
            continue
        cells = [row[index] if index < len(row) else "" for row in rows]
        if name in columns and columns[name] != cells:
            name = f"{name} (column {index + 1})"
        columns[name] = cells
    return columns


def _check_version(table: RawTable) -> None:
    # A row of totals holds the sum of the versions, so the usual value counts.
    versions = collections.Counter(map(as_text, table.cells.get(FORMAT_COLUMN, [])))
    for version, _ in versions.most_common(1):
        if version.isdecimal():
            check_format({"format": int(version)}, table.path)
