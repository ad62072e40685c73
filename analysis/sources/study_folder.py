"""A study's folder, which may hold its runs, only its tables, or both."""

import dataclasses
from pathlib import Path

from analysis.sources.run_table import Runs
from analysis.sources.study_records import read_records
from analysis.sources.study_tables import RESULTS, read_tables, write_results
from analysis.sources.tables.filters import apply_filters
from analysis.sources.tables.table_options import TableOptions
from attnres_jax.base.errors import UserError
from attnres_jax.records.files import DamagedRecordError
from attnres_jax.records.outcomes import EARLIER, earlier_versions
from attnres_jax.records.run import Result, RunRecord
from attnres_jax.records.status import Status
from attnres_jax.records.study import RUNS, StudyManifest

__all__ = ["is_study_folder", "read_folder", "read_study", "write_results"]

_REBUILD = "Sweep the study into this folder again, which rebuilds it and keeps the finished runs."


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
