"""Writes a report: one self-contained page, each figure as PNG and PDF, and the numbers as JSON, CSV and LaTeX.

A notebook's summary is made like the page. Jinja escapes every value, so users' names stay text.
"""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
from matplotlib.figure import Figure

from analysis.compare.findings import Findings
from analysis.compare.record import FitRecord
from analysis.report import frames, latex
from analysis.report.answer import answer
from analysis.report.figures.gallery import caption, draw_figures, figures_of
from analysis.report.figures.style import Look, ignoring_missing_glyphs
from analysis.report.fit_json import fit_record
from analysis.report.labels import DisplayNames
from analysis.report.methods import methods, terms
from analysis.report.text_tables import tables
from analysis.report.views import COLUMN_WIDTH
from analysis.report.warnings import notes_of, warnings_of
from analysis.sources.scores import one_row_each
from analysis.sources.study_folder import as_csv
from attnres_jax.records.files import StoredRecord, list_writable_folder
from attnres_jax.records.outputs import PAGE_MARK, Files, write_outputs
from attnres_jax.records.study import REPORT, StudyManifest

PAGE = "index.html"
LATEX_TABLE = "table.tex"
_DOTS_PER_INCH = 200


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("analysis", "report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["data_url"] = lambda png: "data:image/png;base64," + base64.b64encode(png).decode()


def write_report(findings: Findings, folder: Path, look: Look) -> Path:
    """Writes the report into `folder`, which must be empty or hold an earlier one, and returns the page's path."""
    if _is_our_report(folder):
        list_writable_folder(folder)
    else:
        FitRecord.claim(folder)
    figures = draw_figures(findings, look)
    images = figure_files(figures, possible=figures_of(findings))
    files = {
        # It comes first, so that an interrupted report is recognised.
        FitRecord.FILE: fit_record(findings).to_text().encode(),
        **_table_files(findings),
        **latex_file(findings, look),
        **images,
        **page_file(findings, look, list(figures), images),
    }
    write_outputs(folder, files)
    return folder / PAGE


def save_figures(figures: Mapping[str, Figure], folder: Path, record: StoredRecord) -> None:
    """Writes a record and the figures that show it, in place of those that we wrote into `folder` before."""
    write_outputs(folder, {record.FILE: record.to_text().encode(), **figure_files(figures)})


def figure_files(figures: Mapping[str, Figure], possible: Iterable[str] = ()) -> Files:
    """Returns each figure as PNG and PDF, and None for the files of the other `possible` ones."""
    files: dict[str, bytes | None] = {f"{name}.{suffix}": None for name in possible for suffix in ("png", "pdf")}
    for name, figure in figures.items():
        files[f"{name}.png"] = _as_png(figure)
        # Working out the layout takes as long as drawing, and the PDF can use that of the PNG.
        figure.set_layout_engine("none")
        files[f"{name}.pdf"] = _as_pdf(figure)
    return files


def page_file(findings: Findings, look: Look, names: Sequence[str], images: Files) -> Files:
    """Returns the page, with the figures of these names, whose files are among `images`."""
    pictures = [Picture(name, caption(findings, name), images[f"{name}.png"] or b"") for name in names]
    if pictures and look.width > COLUMN_WIDTH:
        main = pictures[0]
        narrow = draw_figures(findings, look.at_width(COLUMN_WIDTH), [main.name])[main.name]
        pictures[0] = main._replace(narrow_png=_as_png(narrow))
    return {PAGE: render_page(findings, look.names, pictures, look.width).encode()}


def score_files(findings: Findings) -> Files:
    """Returns each run's further scores, and the comparisons on them."""
    return {
        "scores.csv": as_csv(one_row_each(findings.source.frame)),
        "score_comparisons.csv": as_csv(frames.scores_frame(findings)),
    }


def latex_file(findings: Findings, look: Look) -> Files:
    """Returns the headline table, if these findings give one."""
    if not latex.has_table(findings):
        return {LATEX_TABLE: None}
    return {LATEX_TABLE: latex.to_latex(findings, look.names, look.width).encode()}


def _is_our_report(folder: Path) -> bool:
    """Tells whether the folder is known to be a report's, even if its fit.json is lost or damaged."""
    if folder.name == REPORT and (folder.parent / StudyManifest.FILE).is_file():
        return True
    return (folder / PAGE).is_file() and PAGE_MARK in (folder / PAGE).read_bytes()


def _table_files(findings: Findings) -> Files:
    numbers = {
        "fits": frames.fits_frame(findings).reset_index(),
        "multipliers": frames.multipliers_frame(findings).reset_index(),
        "gaps": frames.gaps_frame(findings),
        "residuals": frames.residuals_frame(findings),
        "horizons": frames.horizons_frame(findings),
        "effort": frames.effort_frame(findings),
        "neighbours": frames.neighbours_frame(findings),
    }
    return {**{f"{name}.csv": as_csv(frame) for name, frame in numbers.items()}, **score_files(findings)}


def _as_png(figure: Figure) -> bytes:
    file = io.BytesIO()
    with ignoring_missing_glyphs():
        figure.savefig(file, format="png", dpi=_DOTS_PER_INCH)
    return file.getvalue()


def _as_pdf(figure: Figure) -> bytes:
    file = io.BytesIO()
    with ignoring_missing_glyphs():
        # Without a date, the same numbers give the same file.
        figure.savefig(file, format="pdf", metadata={"CreationDate": None})
    return file.getvalue()


class Picture(NamedTuple):
    """A figure as the page shows it. It is embedded, so that the page needs no other file."""

    name: str
    caption: str
    png: bytes
    narrow_png: bytes | None = None
    """The figure drawn for one column, which a phone shows in its place."""


def render_summary(findings: Findings, names: DisplayNames) -> str:
    """Returns the answer, the warnings and the tables as a fragment of HTML."""
    template = _TEMPLATES.get_template("summary.html")
    return template.render(
        answer=answer(findings, names), warnings=warnings_of(findings), tables=tables(findings, names)
    )


def render_page(findings: Findings, names: DisplayNames, pictures: Sequence[Picture], width: float) -> str:
    """Returns the whole page. `width` is that of the figures, in inches."""
    design = findings.source.design
    title = design.name if design and design.name else findings.source.source.rpartition("/")[2]
    return _TEMPLATES.get_template("page.html").render(
        title=title,
        description=design.description if design else "",
        answer=answer(findings, names),
        warnings=warnings_of(findings),
        notes=notes_of(findings),
        pictures=pictures,
        width=width,
        tables=tables(findings, names),
        methods=methods(findings, names),
        terms=terms(findings),
        provenance={
            **findings.source.provenance,
            "runs": f"{len(findings.selection.all_runs)} used, {len(findings.selection.lost)} without a usable loss",
            "FLOPs": findings.selection.convention,
        },
    )
