"""The HTML page, and the summary that a notebook shows. Jinja escapes every value, so users' names stay text."""

import base64
from collections.abc import Sequence
from typing import NamedTuple

import jinja2

from analysis.compare.findings import Findings
from analysis.report.answer import answer
from analysis.report.labels import DisplayNames
from analysis.report.methods import methods, terms
from analysis.report.text_tables import tables
from analysis.report.warnings import warnings_of

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("analysis", "report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["data_url"] = lambda png: "data:image/png;base64," + base64.b64encode(png).decode()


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
