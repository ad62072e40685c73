"""How large a table may be. Each limit is checked before the work that would grow past it."""

from pathlib import Path

from attnres_jax.base.errors import UserError

MAX_BYTES = 50 * 2**20
MAX_ROWS = 100_000
MAX_COLUMNS = 5_000
# Rows times columns, whether or not the cells are filled.
MAX_CELLS = 20_000_000
MAX_VARIANTS = 200
# A file may hold titles, notes and totals beside its rows.
ROWS_OF_NOTES = 100


def too_large(path: Path, limit: str) -> UserError:
    """Returns the refusal of a file that would take too long or too much memory to read."""
    return UserError(f"{path} is over the limit of {limit}. A table needs one row per finished run.")


def check_shape(path: Path, rows: int, columns: int) -> None:
    """Raises `too_large` for the first limit that such a table is over."""
    if rows > MAX_ROWS:
        raise too_large(path, f"{MAX_ROWS:,} rows")
    if columns > MAX_COLUMNS:
        raise too_large(path, f"{MAX_COLUMNS:,} columns")
    if rows * columns > MAX_CELLS:
        raise too_large(path, f"{MAX_CELLS:,} cells, with {rows:,} rows of {columns:,} columns")
