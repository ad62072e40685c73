"""A study's folder, which may hold its runs, only its tables, or both.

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
from analysis.sources.study_records import read_records
from analysis.sources.tables.guessing import guess_runs
from analysis.sources.tables.header import find_table
from analysis.sources.tables.raw_table import FORMAT_COLUMN
from analysis.sources.tables.table_options import TableOptions, apply_filters
from attnres_jax.base.errors import UserError
from attnres_jax.records.files import FORMAT, DamagedRecordError
from attnres_jax.records.metrics import MAGNITUDES
from attnres_jax.records.outputs import Files, write_outputs
from attnres_jax.records.run import Result, RunRecord
from attnres_jax.records.status import Status
from attnres_jax.records.study import EARLIER, RUNS, StudyManifest, earlier_versions

_REBUILD = "Sweep the study into this folder again, which rebuilds it and keeps the finished runs."
RESULTS = "results.csv"
TUNING = "tuning.csv"
DYNAMICS = "dynamics.csv"

_DYNAMICS_COLUMNS = ("variant", "size", "seed", "sublayer", *MAGNITUDES)
_NEEDED_OF_TRIALS = ("variant", "size", "lr", "flops", "status")
# The value of a setting that a study's manifest does not mention.
_DEFAULT = "default"


def is_study_folder(folder: Path) -> bool:
    """Tells whether `read_folder` would find anything to read."""
    return (folder / StudyManifest.FILE).exists() or (folder / RESULTS).exists()


def read_study(folder: Path) -> Runs:
    """Reads a study from the records of its runs. This is what its tables are written from."""
    manifest = StudyManifest.read(folder)
    if manifest is None:
        raise _no_study(folder)
    return read_records(folder, manifest)


def read_folder(folder: Path, options: TableOptions) -> Runs:
    """Reads a study from its runs, or from its tables if the runs were left behind or the manifest is unusable.

    Args:
        folder: The study's folder.
        options: Of these, the filters that name no role are applied, as they are to a table.
    """
    try:
        manifest = StudyManifest.read(folder)
    except DamagedRecordError as error:
        return _without_manifest(folder, options, error.finding)
    has_runs = _has_runs(folder)
    if manifest is None and has_runs:
        return _without_manifest(folder, options, f"{folder / StudyManifest.FILE} is missing.")
    if not has_runs and (folder / RESULTS).exists():
        return dataclasses.replace(read_tables(folder, manifest, options), is_earlier=folder.parent.name == EARLIER)
    if manifest is None:
        raise _no_study(folder)

    runs = read_records(folder, manifest)
    versions = earlier_versions(folder)
    missing = (runs.frame.status == Status.MISSING).sum() if versions else 0
    if missing:
        change = f"The study has changed, and {missing} of its {len(runs.frame)} runs are not done."
        runs.notices.append(f"{change} `attnres fit {versions[-1]}` fits its earlier results.")
    return dataclasses.replace(runs, frame=apply_filters(runs.frame, options.header_filters, runs.source))


def _has_runs(folder: Path) -> bool:
    return any(any((folder / RUNS).glob(f"*/{record.FILE}")) for record in (RunRecord, Result))


def _without_manifest(folder: Path, options: TableOptions, finding: str) -> Runs:
    """Only the manifest says which folders under `runs/` belong to the study, so none of them is read."""
    if not (folder / RESULTS).exists():
        raise UserError(f"{finding} {_REBUILD}")
    runs = read_tables(folder, None, options)
    runs.notices.append(f"{finding} Read {RESULTS} instead, which is as the last sweep to end left it. {_REBUILD}")
    return runs


def _no_study(folder: Path) -> UserError:
    return UserError(f"{folder} is not a study's folder: it has no {StudyManifest.FILE} and no {RESULTS}.")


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
