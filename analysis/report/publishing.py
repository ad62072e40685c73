"""Writes a finished study's tables and figures into a folder that can be committed, and fitted again without runs."""

import dataclasses
import math
from collections.abc import Callable, Collection
from pathlib import Path

import pandas as pd

from analysis.compare.findings import Findings
from analysis.report.figures.gallery import draw_figures, figures_of
from analysis.report.figures.style import Look
from analysis.report.report_folder import figure_files, latex_file, page_file, score_files
from analysis.sources.names import listing, spreadsheet_safe
from analysis.sources.run_table import Runs
from analysis.sources.study_folder import RESULTS, table_files
from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import locate
from attnres_jax.records.files import contents_of_writable_folder
from attnres_jax.records.outputs import Files, write_outputs
from attnres_jax.records.status import UNSTABLE, Status
from attnres_jax.records.study import RUNS, StudyManifest, read_outcomes

_NAME_COLUMN = "study.name"


def publish(
    findings: Findings, folder: Path, look: Look, wanted: Collection[str], study_files: Callable[[], Files]
) -> list[str]:
    """Writes the study's tables, scores, figures and page, and returns the figures' names.

    Args:
        findings: Those of a study, from the records of its runs.
        folder: It must be new, empty, or hold what was published of this study before. If that has the study's name
            but runs that its folder lacks, it is kept in `replaced/`.
        look: The width of the figures, and the variants' names and colours.
        wanted: The figures to write. By default they are all that the data allow.
        study_files: Gives what trains the study again, once that is known to be done.

    Raises:
        UserError: The study is not done, a figure cannot be drawn, or the folder holds something else.
    """
    _check_is_done(findings.source)
    figures = draw_figures(findings, look, wanted or None)
    lacking = [name for name in wanted if name not in figures]
    if lacking:
        possible = listing(draw_figures(findings, look), 30)
        raise UserError(f"--figure: this study has no figure '{lacking[0]}'. Choose from: {possible}.")
    is_of_other_runs = _check_may_write(findings.source, folder)
    images = figure_files(figures, possible=figures_of(findings))
    tables = {**table_files(findings.source), **score_files(findings), **latex_file(findings, look)}
    page = page_file(_without_paths(findings), look, list(figures), images)
    write_outputs(folder, {**tables, **images, **page, **study_files()}, keep_old=is_of_other_runs)
    return list(figures)


def _without_paths(findings: Findings) -> Findings:
    """The study's folder, and the notices of damaged files in it, say something only about the author's machine."""
    study = findings.source
    provenance = {key: value for key, value in study.provenance.items() if key != "source"}
    source = dataclasses.replace(study, source="Study", provenance=provenance, notices=[])
    return dataclasses.replace(findings, source=source)


def _check_is_done(study: Runs) -> None:
    """A run that collapsed or diverged is a result. One that failed or is missing is not."""
    statuses = [*study.frame.status, *study.trials.get("status", [])]
    not_done = [status for status in statuses if status not in (Status.FINISHED, *UNSTABLE)]
    if not_done:
        raise UserError(
            f"{study.source} is not done: {len(not_done)} of its {len(statuses)} runs and trials are missing or have "
            "failed. Sweep it again first."
        )


def _check_may_write(study: Runs, folder: Path) -> bool:
    """Refuses a folder that holds something else, and tells whether it holds results that `study` cannot give again."""
    others = contents_of_writable_folder(folder)
    if StudyManifest.FILE in others or RUNS in others:
        raise UserError(f"{folder} is a study's own folder. Choose a new or empty one.")
    if not others:
        return False
    name = study.design.name if study.design else None
    published = _published_runs(folder, name)
    # A study is known by its name. One without a name must have every run that was published, reported now or not.
    if published is None or not (name or _has_all_runs(study, published)):
        raise UserError(
            f"{folder} holds something else than this study's earlier publication ({listing(others, 3)}). "
            "Choose a new or empty folder."
        )
    return not _has_all_runs(study, published)


def _published_runs(folder: Path, name: str | None) -> pd.DataFrame | None:
    """Returns the table in `folder`, as text, if it is that of a study with this name."""
    try:
        with (folder / RESULTS).open("rb") as file:
            published = pd.read_csv(file, dtype=str, keep_default_na=False)
    except (FileNotFoundError, ValueError):
        return None
    if not {_NAME_COLUMN, "folder", "loss"} <= set(published.columns):
        return None
    return published if set(published[_NAME_COLUMN]) == {spreadsheet_safe(name or "")} else None


def _has_all_runs(study: Runs, published: pd.DataFrame) -> bool:
    """The losses count too, since the same runs on other hardware are other measurements."""
    outcomes = {spreadsheet_safe(name): outcome for name, outcome in read_outcomes(locate(study.source)).items()}
    for name, loss in zip(published.folder, pd.to_numeric(published.loss, errors="coerce"), strict=True):
        outcome = outcomes.get(name)
        if outcome is None:
            return False
        if math.isfinite(loss) and not math.isclose(loss, outcome.val_loss or math.nan, rel_tol=1e-12):
            return False
    return True
