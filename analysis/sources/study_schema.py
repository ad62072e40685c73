"""The columns of a study's own tables, and reading them by their names. Nothing is guessed here.

A new column of text needs no entry. One of numbers needs its name in `_COUNTS` or `_FRACTIONS`.
"""

import math
import re
from collections.abc import Sequence

import pandas as pd
import pydantic

from analysis.sources import names, scores, study_records
from analysis.sources.run_table import Design, Runs
from analysis.sources.tables import numbers
from analysis.sources.tables.hyperparameters import setting_text
from analysis.sources.tables.raw_table import FORMAT_COLUMN, RawTable, as_text, find_header
from analysis.sources.tables.roles import ROLES
from analysis.sources.tables.table_options import SETTING, TableOptions, filter_table
from attnres_jax.base.errors import UserError
from attnres_jax.records.metrics import MAGNITUDES
from attnres_jax.records.study import SHARED_BY_ALL

# Every table of runs starts with these. Scripts cut columns by position, so new ones go after them.
FIRST_COLUMNS = (
    *("variant", "size", "seed", "params", "tokens", "flops", "loss", "lr", "seconds", "status"),
    *SHARED_BY_ALL,
    *("schedule", "warmup", "epochs", "device", "folder", FORMAT_COLUMN),
)
# A spreadsheet may have grouped the digits of these.
_COUNTS = (
    *("params", "tokens", "flops", "seconds", "steps", "warmup_steps", "mixing_flops", "held_out_tokens"),
    *("blocks", "width", "heads", "sublayers_per_block", "sublayer"),
)
# A lone point or comma in one of these is a decimal mark.
_FRACTIONS = ("loss", "lr", "epochs", "horizon", "predicted_lr", "pace", "held_out_share", *MAGNITUDES)
_DESIGN = {field: f"study.{field}" for field in ("name", "baseline", "report", "budgets", "allow_mismatch", "tuning")}
_KNOWN = (*FIRST_COLUMNS, *_COUNTS, *_FRACTIONS, *_DESIGN.values())

# How a spreadsheet shows a count that is too long for its column, and then saves it.
_ROUNDED = re.compile(r"\d([.,]\d{1,3})?E\+\d+")
_USE_THE_ORIGINAL = "Fit the study's folder, or the table as it was written."


def is_study_table(table: RawTable) -> bool:
    """A report's tables have the format's column too, but no `folder`, and may hold anyone's runs."""
    is_early_table = find_header(FORMAT_COLUMN, table.headers) and find_header("folder", table.headers)
    return bool(is_early_table or find_header(_DESIGN["report"], table.headers))


def read_runs(table: RawTable, options: TableOptions) -> Runs:
    """Reads a `results.csv` or a `tuning.csv`, and applies those filters that name a header."""
    _restore_headers(table)
    filter_table(table, options.header_filters)
    declared_settings = _reassign(table, options)
    frame = typed_frame(table, ("variant", "loss"))
    _check_digits(table)

    design = _read_design(table)
    unknown_roles = [role for role in ROLES if role in frame and role != "loss" and not any(table[role])]
    frame = frame.drop(columns=[*unknown_roles, *_DESIGN.values(), FORMAT_COLUMN], errors="ignore")
    return Runs(
        str(table.path),
        frame.assign(row=table.cells.index),
        table.warnings,
        {"source": str(table.path)},
        settings=tuple(dict.fromkeys([*declared_settings, *study_records.setting_columns(frame)])),
        is_ours=True,
        design=design,
    )


def typed_frame(table: RawTable, required: Sequence[str]) -> pd.DataFrame:
    """Returns the rows of any of our tables, with the types that they have when they are read from the records."""
    _restore_headers(table)
    missing = [column for column in required if column not in table.cells]
    if missing:
        raise UserError(f"{table.path} has no column {names.listing(missing)}.")
    # A run has a size and a status, and a note or a spreadsheet's total lacks one. A variant may be called `total`.
    is_whole = (table.cells.filter(["size", "status"]) != "").all(axis=1)
    table.skip_notes(~table.cells.variant.isin(table.cells.variant[is_whole]))

    fractions = [*(one for one in _FRACTIONS if one in table.cells), *scores.number_columns(table.headers)]
    mark = numbers.decimal_mark([cell for column in fractions for cell in table[column]], small=True) or "."
    settings = study_records.setting_columns(table.cells)
    columns: dict[str, object] = {}
    for column in table.headers:
        cells = table[column]
        if column in fractions or column in _COUNTS:
            columns[column] = numbers.parse_column(table, column, column, mark, small=column in fractions)
        elif column in ("seed", "warmup"):
            columns[column] = [numbers.number_or_word(cell) for cell in cells]
        elif column in ("variant", "size"):
            columns[column] = [as_text(cell) for cell in cells]
        elif column == "status":
            columns[column] = [names.fold(cell).rstrip(".") or "blank" for cell in cells]
        elif column in settings:
            columns[column] = [math.nan if cell == "" else setting_text(cell, mark) for cell in cells]
        else:
            texts = pd.Series([as_text(cell) for cell in cells])
            columns[column] = texts.mask(texts == "")
    return pd.DataFrame(columns)


def design_columns(design: Design) -> dict[str, str | None]:
    """Returns what a study asks for, as the cells that every row of its tables repeats."""
    cells = {column: getattr(design, field) for field, column in _DESIGN.items()}
    return {column: " ".join(map(str, one)) if isinstance(one, tuple) else one for column, one in cells.items()}


def _restore_headers(table: RawTable) -> None:
    """Undoes a change of letter case. Other respellings are refused, as the keys of settings cannot be restored."""
    keeps_its_case = FORMAT_COLUMN in table.cells
    known = {tuple(names.words(column)): column for column in _KNOWN}
    restored = []
    for header in table.headers:
        ours = known.get(tuple(names.words(header)))
        if ours is not None and ours != header.casefold():
            raise UserError(
                f"{table.path} is a study's table whose headers were respelled: '{header}' was '{ours}'. "
                f"{_USE_THE_ORIGINAL}"
            )
        restored.append(ours or (header if keeps_its_case else header.casefold()))
    copies = [header for header in restored if restored.count(header) > 1 or re.search(r" \(column \d+\)$", header)]
    if copies:
        raise UserError(f"{table.path} has two columns of one name: '{copies[0]}'. Remove one of them.")
    table.cells.columns = restored


def _reassign(table: RawTable, options: TableOptions) -> list[str]:
    """Applies `--column`, and returns the headers that it declares as settings."""
    chosen = options.headers_in(table)
    settings = chosen.pop(SETTING, [])
    if scores.scores_among(chosen.get("loss", [])):
        del chosen["loss"]  # `scores.with_loss` swaps it in, with its unit and its fingerprints.
    moved = {role: table.cells[headers[0]] for role, headers in chosen.items() if headers}
    table.cells = table.cells.drop(columns=list(chosen), errors="ignore").assign(**moved)
    return settings


def _check_digits(table: RawTable) -> None:
    """Three digits of the FLOPs would shift a multiplier by up to 1%."""
    shortened = [cell for cell in map(as_text, table.cells.get("flops", [])) if "E" in cell]
    if shortened and all(map(_ROUNDED.fullmatch, shortened)):
        raise UserError(f"{table.path}: a spreadsheet has rounded the flops, as in {shortened[0]}. {_USE_THE_ORIGINAL}")


def _read_design(table: RawTable) -> Design | None:
    """Undoes `design_columns`. The earliest tables do not have them."""
    cells = {}
    for field, column in _DESIGN.items():
        values = set(map(as_text, table.cells.get(column, []))) - {""}
        if len(values) > 1:
            raise UserError(
                f"{table.path} has rows of several studies, which differ in '{column}'. "
                "Give their tables as separate sources, or choose rows with --where."
            )
        cells[field] = values.pop() if values else ""
    if not any(cells.values()):
        return None
    if not cells["report"]:
        raise UserError(f"{table.path} is a study's table that has lost its '{_DESIGN['report']}'. {_USE_THE_ORIGINAL}")

    fields = {field: cell or None for field, cell in cells.items()} | {
        "description": "",
        "budgets": cells["budgets"].replace(",", ".").split(),
        "allow_mismatch": cells["allow_mismatch"].split(),
    }
    try:
        return pydantic.TypeAdapter(Design).validate_python(fields)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise UserError(f"{table.path}, column '{_DESIGN[str(fault['loc'][0])]}': {fault['msg']}.") from None
