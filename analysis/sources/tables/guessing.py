"""From the cells of somebody's table to `Runs`, with a row for each run and a column for each role."""

import math
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from analysis.sources import names
from analysis.sources.run_table import LossUnit, Runs
from analysis.sources.tables import numbers, roles, sanity_checks
from analysis.sources.tables.columns import ColumnRoles, assign_roles
from analysis.sources.tables.hyperparameters import setting_text
from analysis.sources.tables.layouts import tidy
from analysis.sources.tables.raw_table import MAX_CELLS, Cell, RawTable, as_text, too_large
from analysis.sources.tables.table_options import TableOptions, filter_table
from attnres_jax.base.errors import UserError
from attnres_jax.records.status import Status

# The columns that selecting adds to the runs, which a setting must not replace.
_RESERVED = (*roles.ROLES, "row", "cell", "origin")
_FINISHED = re.compile(
    r"(finished|completed?|done|success(ful)?|succeeded|ok|passed|converged|true|yes|[\u2713\u2714\u2705]\ufe0f?)[.!]?$"
)
# Only the start of these must match, as Slurm writes `CANCELLED by 1000`.
_UNFINISHED = re.compile(
    r"diverged|collapsed|fail|crash|kill|running|pending|queued|preempt|missing|interrupt|time[ _-]?d?[ _-]?out|cancel"
    r"|error|abort|stopped|oom|out[ _]of[ _]memory|node[ _]fail|nan|no loss|incomplete|unfinished"
)
# A loss that reads so was measured. One that is blank or `-` was not.
_DIVERGED = re.compile(r"[-+]?(nan|inf|infinity)|diverged")


def guess_runs(table: RawTable, options: TableOptions) -> Runs:
    """Works out what a table's columns mean, and applies those filters that name a header."""
    tidy(table)
    filter_table(table, options.header_filters)
    found = assign_roles(table, options)
    mark = _decimal_mark(table, found, options.perplexity)

    def read_numbers(header: str, role: str, small: bool) -> list[float]:
        unit = options.factors.get(role) or roles.split_unit(header, role)[1]
        return numbers.parse_column(table, header, role, mark, unit, small)

    shared: dict[str, Sequence[object]] = {"row": list(table.cells.index)}
    for role, header in found.headers.items():
        if role in roles.NUMERIC:
            shared[role] = read_numbers(header, role, small=role == "lr")
        elif role == "step":
            shared[role] = _steps(table[header], mark)
        elif role == "status":
            shared[role] = _statuses(table, header)
        else:
            shared[role] = _labels(table[header], role)
    for header in (*found.settings, *found.possible_settings):
        shared[_setting_name(header)] = [setting_text(cell, mark) for cell in table[header]]

    # A wide table becomes a long one, with its rows repeated for each variant.
    if len(found.losses) * len(table.cells) * len(shared) > MAX_CELLS:
        raise too_large(table.path, f"{MAX_CELLS:,} cells, once each of its losses has a row")
    parts = []
    for variant, header in found.losses.items():
        part = pd.DataFrame(shared).assign(loss=read_numbers(header, "loss", small=not options.perplexity))
        parts.append(_with_divergences(part if variant is None else part.assign(variant=variant), table[header]))
    frame = pd.concat(parts, ignore_index=True)

    losses = list(found.losses.values())
    used = {**found.headers, "loss": ", ".join(losses)}
    checked = found.headers if len(losses) > 1 else used
    sanity_checks.check_logarithms(
        table, frame, {role: checked[role] for role in checked if role not in options.factors}
    )
    if options.perplexity:
        frame = _from_perplexities(table, frame, losses)
    elif "loss" not in options.factors:
        check = sanity_checks.check_is_a_score if options.higher_is_better else sanity_checks.check_is_a_loss
        check(table, frame, losses)
    unit = LossUnit.BITS_PER_BYTE if any(map(roles.is_bits_per_byte, losses)) else LossUnit.NATS
    return Runs(
        str(table.path),
        frame,
        table.warnings,
        {"source": str(table.path), "columns": "; ".join(f"{role} = {header}" for role, header in used.items())},
        settings=tuple(map(_setting_name, found.settings)),
        possible_settings=tuple(map(_setting_name, found.possible_settings)),
        loss_unit=LossUnit.SCORE if options.higher_is_better else unit,
        higher_is_better=options.higher_is_better,
    )


def _decimal_mark(table: RawTable, found: ColumnRoles, perplexity: bool) -> numbers.Mark | None:
    """The losses are asked first: they are small, so their mark cannot be grouping digits."""
    losses = [cell for header in found.losses.values() for cell in table[header]]
    others = [cell for role, header in found.headers.items() if role in roles.NUMERIC for cell in table[header]]
    return numbers.decimal_mark(losses, small=not perplexity) or numbers.decimal_mark(others)


def _setting_name(header: str) -> str:
    return f"{header} (setting)" if header in _RESERVED else header


def _labels(cells: Sequence[Cell], role: str) -> list[str]:
    """Returns a column of names, in which what is meant to be the same is spelled the same."""
    if role in ("seed", "warmup"):
        return [numbers.number_or_word(cell) for cell in cells]
    texts = [as_text(cell) for cell in cells]
    if role == "variant":
        texts = names.variant_names([text.rstrip(".,;") or text for text in texts])
    # pandas writes a missing name as nan.
    return names.unify_spellings(["" if text == "nan" else text for text in texts])


def _statuses(table: RawTable, header: str) -> list[str]:
    """Returns `Status.FINISHED` for each word that means it, and any other word as the table has it."""
    written = [names.fold(as_text(cell)) for cell in table[header]]
    statuses = [Status.FINISHED.value if _FINISHED.match(word) else word for word in written]
    # A column that only ever notes trouble is blank where there was none.
    blank = "blank" if Status.FINISHED in statuses else Status.FINISHED.value
    statuses = [status or blank for status in statuses]

    unknown = [word for word in dict.fromkeys(statuses) if word != Status.FINISHED and not _UNFINISHED.match(word)]
    if unknown:
        table.warnings.append(
            f"The column '{header}' has the unknown status {names.listing(map(repr, unknown))}, which does not count "
            "as finished. To fit such rows, give --column status=none and choose the rows with --where."
        )
    return statuses


def _steps(cells: Sequence[Cell], mark: numbers.Mark | None) -> list[float]:
    """Returns the number in each of `500`, `10k` or `checkpoint-500`, and NaN where there is none."""
    steps = []
    for cell in cells:
        step = numbers.parse_or_nan(cell, "step", mark or ".")
        digits = re.findall(r"\d+", as_text(cell))
        steps.append(float(digits[-1]) if math.isnan(step) and digits else step)
    return steps


def _with_divergences(runs: pd.DataFrame, losses: Sequence[Cell]) -> pd.DataFrame:
    status = runs.get("status", pd.Series(Status.FINISHED.value, runs.index))
    has_diverged = np.array([_DIVERGED.fullmatch(names.fold(cell)) is not None for cell in losses])
    return runs.assign(status=status.mask(has_diverged & (status == Status.FINISHED), Status.DIVERGED.value))


def _from_perplexities(table: RawTable, frame: pd.DataFrame, headers: Sequence[str]) -> pd.DataFrame:
    in_bits = [header for header in headers if roles.is_bits_per_byte(header)]
    if in_bits:
        raise UserError(f"{table.path}: '{in_bits[0]}' holds bits per byte, not perplexities. Leave --perplexity out.")
    impossible = frame.row[frame.loss <= 1]
    if not impossible.empty:
        raise UserError(f"{table.path}, row {impossible.iloc[0]}: a perplexity must be above 1.")
    return frame.assign(loss=np.log(frame.loss))
