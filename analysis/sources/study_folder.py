"""A study's folder, which may hold its runs, only its tables, or both."""

import dataclasses
from pathlib import Path

from analysis.sources.runs import Runs
from analysis.sources.study_records import read_records
from analysis.sources.study_tables import RESULTS, read_tables, write_csv, write_results
from analysis.sources.tables.filters import apply_filters
from analysis.sources.tables.read import TableOptions
from attnres_jax.base.errors import UserError
from attnres_jax.records.run import RunRecord
from attnres_jax.records.study import RUNS, StudyManifest

__all__ = ["is_study_folder", "read_folder", "read_study", "write_csv", "write_results"]


def is_study_folder(folder: Path) -> bool:
    """Tells whether `read_folder` would find anything to read."""
    return (folder / StudyManifest.FILE).exists() or (folder / RESULTS).exists()


def read_study(folder: Path) -> Runs:
    """Reads a study from the records of its runs. This is what its tables are written from."""
    manifest = StudyManifest.read(folder)
    if manifest is None:
        raise UserError(f"{folder} is not a study's folder: it has no {StudyManifest.FILE} and no {RESULTS}.")
    return read_records(folder, manifest)


def read_folder(folder: Path, options: TableOptions) -> Runs:
    """Reads a study from its runs, or from its tables if the runs were left behind.

    The filters that name no role are applied, as `read_table` does.
    """
    has_runs = (folder / StudyManifest.FILE).exists() and any((folder / RUNS).glob(f"*/{RunRecord.FILE}"))
    if not has_runs and (folder / RESULTS).exists():
        return read_tables(folder, StudyManifest.read(folder), options)
    runs = read_study(folder)
    filters = [test for test in options.filters if not options.names_a_role(test)]
    return dataclasses.replace(runs, frame=apply_filters(runs.frame, filters, runs.source))
