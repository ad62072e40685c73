"""A study's folder, which may hold its runs, only its tables, or both."""

import dataclasses
from pathlib import Path

from analysis.sources.runs import Runs
from analysis.sources.study_records import read_records
from analysis.sources.study_tables import RESULTS, read_tables, write_csv, write_results
from analysis.sources.tables.filters import apply_filters
from analysis.sources.tables.read import TableOptions
from attnres_jax.base.errors import UserError
from attnres_jax.records.files import DamagedRecordError
from attnres_jax.records.outcomes import earlier_versions
from attnres_jax.records.run import Result, RunRecord
from attnres_jax.records.status import Status
from attnres_jax.records.study import RUNS, StudyManifest

__all__ = ["is_study_folder", "read_folder", "read_study", "write_csv", "write_results"]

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


def read_folder(folder: Path, options: TableOptions, *, may_fall_back: bool = False) -> Runs:
    """Reads a study from its runs, or from its tables if the runs were left behind or the manifest is unusable.

    Args:
        folder: The study's folder.
        options: Of these, the filters that name no role are applied, as `read_table` does.
        may_fall_back: Whether to read the results from before the study changed, while its new runs compare nothing.
    """
    try:
        manifest = StudyManifest.read(folder)
    except DamagedRecordError as error:
        return _without_manifest(folder, options, error.finding)
    has_runs = _has_runs(folder)
    if manifest is None and has_runs:
        return _without_manifest(folder, options, f"{folder / StudyManifest.FILE} is missing.")
    if not has_runs and (folder / RESULTS).exists():
        return read_tables(folder, manifest, options)
    if manifest is None:
        raise _no_study(folder)

    runs = read_records(folder, manifest)
    versions = earlier_versions(folder)
    missing = (runs.frame.status == Status.MISSING).sum() if versions else 0
    if missing:
        change = f"The study has changed, and {missing} of its {len(runs.frame)} runs are not done."
        if may_fall_back and not _has_a_whole_size(runs):
            earlier = read_folder(versions[-1], options)
            fallback = f"{change} These are its earlier results, from {versions[-1]}, without any of the new runs."
            return dataclasses.replace(earlier, is_earlier=True, notices=[fallback, *runs.notices, *earlier.notices])
        runs.notices.append(f"{change} `attnres fit {versions[-1]}` fits its earlier results.")
    filters = [test for test in options.filters if not options.names_a_role(test)]
    return dataclasses.replace(runs, frame=apply_filters(runs.frame, filters, runs.source))


def _has_runs(folder: Path) -> bool:
    return any(any((folder / RUNS).glob(f"*/{record.FILE}")) for record in (RunRecord, Result))


def _has_a_whole_size(runs: Runs) -> bool:
    """Tells whether every variant has a run that has ended, at some size."""
    ended = runs.frame[runs.frame.status != Status.MISSING]
    return bool((ended.groupby("size").variant.nunique() == runs.frame.variant.nunique()).any())


def _without_manifest(folder: Path, options: TableOptions, finding: str) -> Runs:
    """Only the manifest says which folders under `runs/` belong to the study, so none of them is read."""
    if not (folder / RESULTS).exists():
        raise UserError(f"{finding} {_REBUILD}")
    runs = read_tables(folder, None, options)
    runs.notices.append(f"{finding} Read {RESULTS} instead, which is as the last sweep to end left it. {_REBUILD}")
    return runs


def _no_study(folder: Path) -> UserError:
    return UserError(f"{folder} is not a study's folder: it has no {StudyManifest.FILE} and no {RESULTS}.")
