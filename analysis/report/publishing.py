"""Writes a finished study's tables and figures into a folder that can be committed, and fitted again without runs."""

from collections.abc import Collection
from pathlib import Path

import pandas as pd

from analysis.compare.findings import Findings
from analysis.report.figures.catalogue import draw_figures, figures_of
from analysis.report.figures.look import Look
from analysis.report.saving import figure_files, latex_file
from analysis.sources.names import listing, spreadsheet_safe
from analysis.sources.runs import Runs
from analysis.sources.study_tables import RESULTS, table_files
from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import locate
from attnres_jax.records.files import contents_of_writable_folder
from attnres_jax.records.outcomes import run_folders
from attnres_jax.records.outputs import write_outputs
from attnres_jax.records.status import UNSTABLE, Status
from attnres_jax.records.study import RUNS, StudyManifest

_NAME_COLUMN = "study.name"


def publish(findings: Findings, folder: Path, look: Look, wanted: Collection[str] = ()) -> list[str]:
    """Writes the study's tables, its headline table in LaTeX and its figures, and returns the figures' names.

    Args:
        findings: Those of a study, from the records of its runs.
        folder: It must be new, empty, or hold what was published of this study before.
        look: The width of the figures, and the variants' names and colours.
        wanted: The figures to write. By default they are all that the data allow.

    Raises:
        UserError: The study is not done, a figure cannot be drawn, or the folder holds something else.
    """
    _check_is_done(findings.source)
    figures = draw_figures(findings, look, wanted or None)
    lacking = [name for name in wanted if name not in figures]
    if lacking:
        possible = listing(draw_figures(findings, look), 30)
        raise UserError(f"--figure: this study has no figure '{lacking[0]}'. Choose from: {possible}.")
    _check_may_write(findings.source, folder)
    files = {**table_files(findings.source), **latex_file(findings, look)}
    write_outputs(folder, {**files, **figure_files(figures, possible=figures_of(findings))})
    return list(figures)


def _check_is_done(study: Runs) -> None:
    """A run that collapsed or diverged is a result. One that failed or is missing is not."""
    statuses = [*study.frame.status, *study.trials.get("status", [])]
    not_done = [status for status in statuses if status not in (Status.FINISHED, *UNSTABLE)]
    if not_done:
        raise UserError(
            f"{study.source} is not done: {len(not_done)} of its {len(statuses)} runs and trials are missing or have "
            "failed. Sweep it again first."
        )


def _check_may_write(study: Runs, folder: Path) -> None:
    others = contents_of_writable_folder(folder)
    if StudyManifest.FILE in others or RUNS in others:
        raise UserError(f"{folder} is a study's own folder. Choose a new or empty one.")
    if others and not _holds_tables_of(study, folder):
        raise UserError(
            f"{folder} holds something else than this study's earlier publication ({listing(others, 3)}). "
            "Choose a new or empty folder."
        )


def _holds_tables_of(study: Runs, folder: Path) -> bool:
    """A study is known by its name. One without a name must have every run that was published, reported now or not."""
    try:
        with (folder / RESULTS).open("rb") as file:
            published = pd.read_csv(file, dtype=str, keep_default_na=False)
    except (FileNotFoundError, ValueError):
        return False
    if not {_NAME_COLUMN, "folder"} <= set(published.columns):
        return False
    name = study.design.name if study.design else None
    if set(published[_NAME_COLUMN]) != {spreadsheet_safe(name or "")}:
        return False
    own_runs = {spreadsheet_safe(run.name) for run in run_folders(locate(study.source))}
    return bool(name) or set(published.folder) <= own_runs
