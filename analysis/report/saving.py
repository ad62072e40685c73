"""The report: one self-contained page, each figure as PNG and PDF, and the numbers as JSON and CSV."""

import io
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from analysis.compare.findings import Findings
from analysis.report import tables as summary
from analysis.sources.study_folder import write_csv
from attnres_jax import records

PAGE = "index.html"
NUMBERS = "fit.json"


def write_report(findings: Findings, folder: Path) -> Path:
    from analysis.report import page
    from analysis.report.figures import catalogue as figures

    records.claim(folder, NUMBERS)
    found = findings.to_dict()
    records.write(folder / NUMBERS, found)
    frames = {
        "fits": summary.fits_frame(found).reset_index(),
        "multipliers": summary.multipliers_frame(found).reset_index(),
        "gaps": _stacked(found["gaps"]),
        "residuals": _stacked({variant: fit["residuals"] for variant, fit in found["fits"].items()}),
    }
    frames["scores"] = findings.source.scores
    for name, frame in frames.items():
        write_csv(frame, folder / f"{name}.csv")
    captions = {draw.__name__: caption for draw, caption in figures.CAPTIONS.items()}
    images = save_figures(figures.draw_all(findings), folder, captions)
    embedded = [(name, captions[name], png) for name, png in images.items()]
    records.write_text(folder / PAGE, page.render_page(findings, embedded))
    return folder / PAGE


def save_figures(figures: Mapping[str, Any], folder: Path, possible: Iterable[str]) -> dict[str, bytes]:
    """Writes each figure as PNG and PDF, and returns the PNGs. `possible` names all that `draw` can give."""
    import matplotlib  # Slow to import, and a notebook's summary needs none of it.

    from analysis.report.figures.style import RC

    images = {}
    with matplotlib.rc_context(RC), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # The tables still show the name.
        for name, figure in figures.items():
            figure.savefig(png := io.BytesIO(), format="png", dpi=200)
            figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
            images[name] = png.getvalue()
            (folder / f"{name}.png").write_bytes(images[name])
            (folder / f"{name}.pdf").write_bytes(pdf.getvalue())
    for name in set(possible) - images.keys():  # An earlier figure must not pass for one of these.
        for suffix in ("png", "pdf"):
            (folder / f"{name}.{suffix}").unlink(missing_ok=True)
    return images


def _stacked(by_variant: dict[str, list[records.Record]]) -> pd.DataFrame:
    return pd.DataFrame([{"variant": variant, **row} for variant, rows in by_variant.items() for row in rows])
