"""The HTML page. Jinja escapes every value, so names from users stay text."""

import base64

import jinja2

from analysis.compare.findings import Findings
from analysis.report.tables import tables

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("analysis", "report"), autoescape=True, undefined=jinja2.StrictUndefined
)


def render_summary(findings: Findings) -> str:
    return _TEMPLATES.get_template("summary.html").render(tables=tables(findings)[::-1], warnings=findings.warnings)


def render_page(findings: Findings, figures: list[tuple[str, str, bytes]]) -> str:
    """`figures` are a name, a caption and a PNG each. They are embedded: the page needs no other file."""
    study = findings.source.study or {}
    every_table = tables(findings)[::-1]
    return _TEMPLATES.get_template("page.html").render(
        title=study.get("name") or findings.source.source.rpartition("/")[2],
        description=study.get("description", ""),
        tables=every_table[:1],
        more_tables=every_table[1:],
        warnings=findings.warnings,
        figures=[(name, caption, base64.b64encode(png).decode()) for name, caption, png in figures],
        provenance={
            **findings.source.provenance,
            "runs": f"{len(findings.selection.runs)} used, {len(findings.selection.lost)} without a loss",
            "FLOPs": findings.selection.convention,
        },
    )
