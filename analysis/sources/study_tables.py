"""Writing a study's tables, and reading them where they are passed on without its runs.

The tables hold all that the analysis needs to give the study's own result: beside each run its settings, and on
every row what the study asks for.
"""

import dataclasses
from pathlib import Path
from typing import Any

import pandas as pd

from analysis.sources import study_records, study_schema
from analysis.sources.names import spreadsheet_safe
from analysis.sources.run_table import Runs
from analysis.sources.tables.guessing import guess_runs
from analysis.sources.tables.header import find_table
from analysis.sources.tables.raw_table import FORMAT_COLUMN
from analysis.sources.tables.table_options import TableOptions
from attnres_jax.base.errors import UserError
from attnres_jax.records.files import FORMAT
from attnres_jax.records.metrics import MAGNITUDES
from attnres_jax.records.outputs import Files, write_outputs
from attnres_jax.records.study import StudyManifest

RESULTS = "results.csv"
TUNING = "tuning.csv"
DYNAMICS = "dynamics.csv"

_DYNAMICS_COLUMNS = ("variant", "size", "seed", "sublayer", *MAGNITUDES)
_NEEDED_OF_TRIALS = ("variant", "size", "lr", "flops", "status")
# The value of a setting that a study's manifest does not mention.
_DEFAULT = "default"


def write_results(runs: Runs, folder: Path) -> None:
    """Writes a study's tables into `folder`, in place of those that we wrote there before."""
    write_outputs(folder, table_files(runs))


def table_files(runs: Runs) -> Files:
    """Returns a study's tables as CSV. The tuning trials stay apart from the reported runs."""
    files = {}
    for name, frame in ((RESULTS, runs.frame), (TUNING, runs.trials)):
        later_columns = [column for column in frame if column not in study_schema.FIRST_COLUMNS]
        table = frame.reindex(columns=[*study_schema.FIRST_COLUMNS, *later_columns])
        if runs.design is not None:
            table = table.assign(**study_schema.design_columns(runs.design))
        files[name] = as_csv(table)
    return files | {DYNAMICS: as_csv(runs.dynamics)}


def as_csv(frame: pd.DataFrame) -> bytes | None:
    """Returns a table with the version of its format, or None if it is empty."""
    if frame.empty:
        return None
    table = frame.assign(**{FORMAT_COLUMN: FORMAT}).map(spreadsheet_safe)
    return table.to_csv(index=False, lineterminator="\n").encode()


def read_tables(folder: Path, manifest: StudyManifest | None, options: TableOptions) -> Runs:
    """Reads a folder that has a study's tables, and perhaps its manifest, but not its runs."""
    results = read_file(folder / RESULTS, options, manifest)
    trials = pd.DataFrame()
    if (folder / TUNING).exists():
        trials = read_file(folder / TUNING, TableOptions()).frame
        missing = [role for role in _NEEDED_OF_TRIALS if role not in trials]
        if missing:
            raise UserError(f"{folder / TUNING} has no column for {missing[0]}.")
    dynamics = pd.DataFrame()
    if (folder / DYNAMICS).exists():
        table = find_table(folder / DYNAMICS, _DYNAMICS_COLUMNS)
        dynamics = study_schema.typed_frame(table, _DYNAMICS_COLUMNS)[list(_DYNAMICS_COLUMNS)]
    return dataclasses.replace(results, source=str(folder), trials=trials, dynamics=dynamics)


def read_file(path: Path, options: TableOptions, manifest: StudyManifest | None = None) -> Runs:
    """Reads a study's table by its schema, and hands any other to the reader that guesses."""
    table = find_table(path, [header for headers in options.columns.values() for header in headers])
    if not study_schema.is_study_table(table):
        return guess_runs(table, options)

    runs = study_schema.read_runs(table, options)
    if manifest is not None:
        runs.design = study_records.design_of(manifest)
        if not runs.settings and "size" in runs.frame:
            runs.frame = _completed_from(manifest, runs.frame)
            runs.settings = study_records.setting_columns(runs.frame)
    if runs.design is not None:
        runs.provenance = study_records.study_provenance(path, runs.design)
    runs.warnings += study_records.study_warnings(runs.frame)
    return runs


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
