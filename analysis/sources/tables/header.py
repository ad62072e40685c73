"""Finding the table in a file: its grid, its header row, and the rows below that hold runs."""

import collections
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from analysis.sources import names
from analysis.sources.tables import roles
from analysis.sources.tables.formats import read_grids
from analysis.sources.tables.limits import MAX_COLUMNS, ROWS_OF_NOTES, check_shape
from analysis.sources.tables.raw_table import FORMAT_COLUMN, Cell, Grid, Row, Sheet, as_text, clean
from attnres_jax.base.errors import UserError
from attnres_jax.records.files import check_format

_ROWS_TO_SEARCH = 50
# Judging a cell as a header is slow, so fewer rows of a very wide table are searched.
_CELLS_TO_SEARCH = 10_000
# A loss beside a measure of scale, or a column that the user named, outweighs any number of weaker signs.
_STRONG_SIGN = 4
# The evidence of a header with a loss and one measure of scale.
_FULL_HEADER = _STRONG_SIGN + 1
_SUMMARY_WORD = re.compile(r"(grand |sub)?totals?:?|sum|mean|average|avg|median")
# A word such as `mean` that heads this many complete rows in the variants' column is a variant's name.
_ROWS_OF_A_VARIANT = 3


class _Candidate(NamedTuple):
    """The row of a grid that looks most like a header."""

    grid: Grid
    position: int
    evidence: int
    fits_the_rows: bool

    @property
    def merit(self) -> tuple[int, bool]:
        # A title can name roles too, but then the rows below it are wider or narrower.
        return self.evidence, self.fits_the_rows


def find_sheet(path: Path, expected: Sequence[str], warnings: list[str]) -> Sheet:
    """Reads the table whose header names the most roles. That also settles the delimiter.

    Args:
        path: The file.
        expected: Headers that the user has named.
        warnings: Gains a sentence for each thing that is left out.
    """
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
    worth_naming = min(best.merit, (_FULL_HEADER, False))
    ignored = [other.grid.name for other in candidates if other is not best and other.merit >= worth_naming]
    if any(ignored):
        warnings.append(f"Read {best.grid.name}, and ignored {names.listing(ignored)}.")
    rows = best.grid.rows[best.position :]
    least_runs = sum(map(_has_content, rows)) + best.grid.unread_rows - ROWS_OF_NOTES
    check_shape(path, least_runs, len(rows[0].cells))
    sheet = _make_sheet(path, rows, warnings)
    _check_version(sheet)
    return sheet


def _best_row(grid: Grid, expected: Sequence[str]) -> _Candidate | None:
    filled = [index for index, row in enumerate(grid.rows) if _has_content(row)]
    if not filled:
        return None
    usual_width = len(grid.rows[filled[len(filled) // 2]].cells)
    best = None
    searched_cells = 0
    for index in filled[:_ROWS_TO_SEARCH]:
        number, cells = grid.rows[index]
        header = _as_header(Row(number, cells[:MAX_COLUMNS]))
        fits_the_rows = len(cells) == usual_width and usual_width > 1
        candidate = _Candidate(grid, index, _evidence(header, expected), fits_the_rows)
        if best is None or candidate.merit > best.merit:
            best = candidate
        searched_cells += len(set(header))
        if searched_cells > _CELLS_TO_SEARCH:
            break
    return best


def _has_content(row: Row) -> bool:
    return row.cells.count("") + row.cells.count(None) < len(row.cells)


def _evidence(header: list[str], expected: Sequence[str]) -> int:
    if len(header) < 2:
        return 0
    scales = sum(1 for role in (*roles.SCALE, "size") if roles.candidates(header, role))
    named = sum(1 for name in expected if roles.find_header(name, header) is not None)
    evidence = scales + _STRONG_SIGN * named
    if not any(_could_head_a_loss(name) for name in header):
        return evidence
    if evidence > 0:
        return evidence + _STRONG_SIGN
    # A comparison at one size may have no measure of scale at all.
    has_labels = any(roles.candidates(header, role) for role in ("variant", "seed", "variant or name"))
    return 1 if has_labels else 0


def _could_head_a_loss(header: str) -> bool:
    is_baseline = names.variant_name(header) in names.BASELINES
    return is_baseline or roles.looks_like(header, "loss") or roles.looks_like(header, "perplexity")


def _as_header(row: Row) -> list[str]:
    header = [as_text(clean(cell)) for cell in row.cells]
    if header:
        # NumPy writes its header as a comment.
        header[0] = header[0].removeprefix("# ")
    return header


def _make_sheet(path: Path, rows: list[Row], warnings: list[str]) -> Sheet:
    """Makes columns of the rows, of which the first is the header."""
    header = _as_header(rows[0])
    body = [Row(row.number, [clean(cell) for cell in row.cells]) for row in rows[1:]]
    body = [row for row in body if _filled(row) and not _repeats_header(row, header)]

    skipped = _notes_and_totals(body, header)
    if skipped:
        warnings.append(f"Skipped rows that hold a note or a total: {names.listing(sorted(skipped))}.")
    body = [row for row in body if row.number not in skipped]
    check_shape(path, len(body), len(header))
    for row in body:
        if any(cell != "" for cell in row.cells[len(header) :]):
            raise UserError(
                f"{path}, row {row.number}: {len(row.cells)} cells under a header of {len(header)}. "
                "Put quotation marks around values that contain the delimiter."
            )
    return Sheet(path, [row.number for row in body], _columns(header, body))


def _filled(row: Row) -> list[Cell]:
    return [cell for cell in row.cells if cell != ""]


def _repeats_header(row: Row, header: list[str]) -> bool:
    """Files that were joined end to end keep the header of each."""
    if len(row.cells) != len(header):
        return False
    return all(names.fold(cell) == names.fold(name) for cell, name in zip(row.cells, header, strict=True))


def _notes_and_totals(body: list[Row], header: list[str]) -> set[int]:
    """Returns the numbers of the rows that hold no run."""
    variants = _variants_in_first_column(body, header)
    seed_columns = [header.index(name) for name in roles.candidates(header, "seed")]
    skipped = set()
    for row in body:
        filled = _filled(row)
        first = names.fold(filled[0])
        is_remark = first.startswith("# ") or _SUMMARY_WORD.fullmatch(first) is not None
        seeds = [names.fold(row.cells[column]) for column in seed_columns if column < len(row.cells)]
        is_over_seeds = any(_SUMMARY_WORD.fullmatch(seed) for seed in seeds)
        if len(filled) == 1 or is_over_seeds or (is_remark and first not in variants):
            skipped.add(row.number)
    return skipped


def _variants_in_first_column(body: list[Row], header: list[str]) -> set[str]:
    """Returns the first cells that surely name a variant, however much they look like `mean` or a comment."""
    if FORMAT_COLUMN in header:
        # Our rows start with a variant and a size. A total that a spreadsheet has added has no size.
        runs = [row for row in body if len(row.cells) == len(header) > 1 and row.cells[1] != ""]
        return {names.fold(row.cells[0]) for row in runs}
    if not roles.looks_like(header[0], "variant"):
        return set()
    counts = collections.Counter(names.fold(row.cells[0]) for row in body if len(_filled(row)) == len(header))
    # Rows that start with `# ` were commented out on purpose, however many they are.
    return {name for name, count in counts.items() if count >= _ROWS_OF_A_VARIANT and not name.startswith("# ")}


def _columns(header: list[str], body: list[Row]) -> dict[str, list[Cell]]:
    columns: dict[str, list[Cell]] = {}
    for index, name in enumerate(header):
        if not name:
            continue
        cells = [row.cells[index] if index < len(row.cells) else "" for row in body]
        if name in columns and columns[name] != cells:
            name = f"{name} (column {index + 1})"
        columns[name] = cells
    return columns


def _check_version(sheet: Sheet) -> None:
    for cell in set(sheet.columns.get(FORMAT_COLUMN, [])):
        version = as_text(cell)
        if version.isdecimal():
            check_format({"format": int(version)}, sheet.path)
