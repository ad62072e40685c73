"""Writing a study's tables, and reading them where they are passed on without its runs.

The tables hold all that the analysis needs to give the study's own result: beside each run its settings, and on
every row what the study asks for.
"""

import dataclasses
import math
from pathlib import Path
from typing import Any

import pandas as pd
import pydantic

from analysis.sources import study_records, validation_sets
from analysis.sources.names import spreadsheet_safe
from analysis.sources.runs import Design, Runs
from analysis.sources.tables import numbers
from analysis.sources.tables.raw_table import FORMAT_COLUMN
from analysis.sources.tables.read import TableOptions, read_measurements, read_table
from analysis.sources.tables.settings import setting_text
from attnres_jax.base.errors import UserError
from attnres_jax.records.fairness import SHARED_BY_ALL
from attnres_jax.records.files import FORMAT
from attnres_jax.records.metrics import MAGNITUDES
from attnres_jax.records.outputs import Files, write_outputs
from attnres_jax.records.study import StudyManifest

RESULTS = "results.csv"
TUNING = "tuning.csv"
DYNAMICS = "dynamics.csv"

# Every table of runs starts with these. Scripts cut columns by position, so new ones go after them.
_FIRST_COLUMNS = (
    *("variant", "size", "seed", "params", "tokens", "flops", "loss", "lr", "seconds", "status"),
    *SHARED_BY_ALL,
    *("schedule", "warmup", "epochs", "device", "folder", FORMAT_COLUMN),
)
_COUNTS = ("blocks", "width", "heads", "sublayers_per_block", "steps", "warmup_steps", "mixing_flops")
# A lone point or comma in one of these is a decimal mark, and groups no digits.
_SMALL_NUMBERS = ("epochs", "horizon", "predicted_lr")
_MAY_BE_BLANK = ("folder", "device", "lr_basis", "trunk", "mixing_count", "shares", "searched", "edges", "tuned_at")
_NEEDED_OF_TRIALS = ("variant", "size", "lr", "flops", "status")
_DESIGN_PREFIX = "study."
# The value of a setting that a study's manifest does not mention.
_DEFAULT = "default"


def write_results(runs: Runs, folder: Path) -> None:
    """Writes a study's tables into `folder`, in place of those that we wrote there before."""
    write_outputs(folder, table_files(runs))


def table_files(runs: Runs) -> Files:
    """Returns a study's tables as CSV. The tuning trials stay apart from the reported runs."""
    files = {}
    for name, frame in ((RESULTS, runs.frame), (TUNING, runs.trials)):
        later_columns = [column for column in frame if column not in _FIRST_COLUMNS]
        table = frame.reindex(columns=[*_FIRST_COLUMNS, *later_columns])
        if runs.design is not None:
            table = table.assign(**_design_columns(runs.design))
        files[name] = as_csv(table)
    return files | {DYNAMICS: as_csv(runs.dynamics)}


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Writes one table."""
    path.write_bytes(as_csv(frame) or b"")


def as_csv(frame: pd.DataFrame) -> bytes | None:
    """Returns a table with the version of its format, or None if it is empty."""
    if frame.empty:
        return None
    table = frame.assign(**{FORMAT_COLUMN: FORMAT}).map(spreadsheet_safe)
    return table.to_csv(index=False, lineterminator="\n").encode()


def read_tables(folder: Path, manifest: StudyManifest | None, options: TableOptions) -> Runs:
    """Reads a folder that has a study's tables, and perhaps its manifest, but not its runs."""
    results = as_study(read_table(folder / RESULTS, options), manifest)
    trials = pd.DataFrame()
    if (folder / TUNING).exists():
        trials = as_study(read_table(folder / TUNING, TableOptions())).frame
        missing = [role for role in _NEEDED_OF_TRIALS if role not in trials]
        if missing:
            raise UserError(f"{folder / TUNING} has no column for {missing[0]}.")
    dynamics = pd.DataFrame()
    if (folder / DYNAMICS).exists():
        dynamics = read_measurements(folder / DYNAMICS, ("variant", "size", "seed"), ("sublayer", *MAGNITUDES))
    return dataclasses.replace(results, source=str(folder), is_ours=True, trials=trials, dynamics=dynamics)


def as_study(table: Runs, manifest: StudyManifest | None = None) -> Runs:
    """Makes sense of the columns that only our tables have. Anyone else's table is returned as it is."""
    if not table.is_ours:
        return table
    design = study_records.design_of(manifest) if manifest else _read_design(table)
    frame = _typed(table.frame)
    if manifest is not None and not study_records.setting_columns(frame):
        frame = _completed_from(manifest, frame)
    provenance = table.provenance
    if design is not None:
        provenance = provenance | study_records.study_provenance(Path(table.source), design)
    return dataclasses.replace(
        table,
        frame=frame,
        warnings=[*table.warnings, *study_records.study_warnings(frame)],
        provenance=provenance,
        settings=tuple(dict.fromkeys([*table.settings, *study_records.setting_columns(frame)])),
        design=design,
    )


def _design_columns(design: Design) -> dict[str, str | None]:
    fields = {
        "name": design.name,
        "baseline": design.baseline,
        "report": design.report,
        "budgets": " ".join(map(repr, design.budgets)),
        "allow_mismatch": " ".join(design.allow_mismatch),
        "tuning": design.tuning,
    }
    return {_DESIGN_PREFIX + field: value for field, value in fields.items()}


def _read_design(table: Runs) -> Design | None:
    """Undoes `_design_columns`. The earliest tables do not have them."""

    def field(name: str) -> str:
        column = table.frame.get(_DESIGN_PREFIX + name, pd.Series(dtype=str))
        values = set(column) - {""}
        if len(values) > 1:
            raise UserError(
                f"{table.source} has rows of several studies, which differ in '{_DESIGN_PREFIX}{name}'. "
                "Give their tables as separate sources, or choose rows with --where."
            )
        return values.pop() if values else ""

    if not field("report"):
        return None
    fields = {
        "name": field("name") or None,
        "description": "",
        "baseline": field("baseline") or None,
        "report": field("report"),
        "budgets": [budget.replace(",", ".") for budget in field("budgets").split()],
        "allow_mismatch": field("allow_mismatch").split(),
        "tuning": field("tuning") or None,
    }
    try:
        return pydantic.TypeAdapter(Design).validate_python(fields)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise UserError(f"{table.source}, column '{_DESIGN_PREFIX}{fault['loc'][0]}': {fault['msg']}.") from None


def _typed(frame: pd.DataFrame) -> pd.DataFrame:
    """Gives the columns without a role the types that they have when they are read from the records."""
    frame = frame.drop(columns=[column for column in frame if column.startswith(_DESIGN_PREFIX)])
    small_numbers = (*_SMALL_NUMBERS, *validation_sets.score_columns(frame))
    for column in (*small_numbers, *_COUNTS):
        if column in frame:
            is_small = column in small_numbers
            frame[column] = [numbers.parse_or_nan(cell, column, small=is_small) for cell in frame[column]]
    for column in study_records.setting_columns(frame):
        frame[column] = [setting_text(cell) if cell else math.nan for cell in frame[column]]
    for column in _MAY_BE_BLANK:
        if column in frame:
            frame[column] = frame[column].mask(frame[column] == "")
    return frame


def _completed_from(manifest: StudyManifest, frame: pd.DataFrame) -> pd.DataFrame:
    """Adds to an early table what the manifest knows: each model's shape, and the settings that a variant changes."""
    changes = {name: study_records.dotted_settings(own) for name, own in manifest.variants.items()}
    changed_keys = list(dict.fromkeys(key for own in changes.values() for key in own))
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for run, planned in zip(manifest.runs, study_records.planned_columns(manifest), strict=True):
        settings = dict.fromkeys(changed_keys, _DEFAULT)
        for layer in (manifest.base, manifest.sizes.get(run.size, {}), manifest.variants.get(run.variant, {})):
            settings |= study_records.dotted_settings(layer)
        rows[run.variant, run.size] = settings | planned
    added = pd.DataFrame([rows.get(labels, {}) for labels in zip(frame.variant, frame["size"], strict=True)])
    return frame.join(added.drop(columns=list(frame), errors="ignore").set_axis(frame.index))
