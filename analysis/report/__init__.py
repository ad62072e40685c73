"""The report: one self-contained page, each figure as PNG and PDF, and the numbers as JSON and CSV."""

import io
import warnings
from pathlib import Path

import pandas as pd

from analysis import summary
from analysis.findings import Findings
from analysis.study_folder import write_csv
from attnres_jax import records

PAGE = "index.html"
NUMBERS = "fit.json"


def write_report(findings: Findings, folder: Path) -> Path:
    import matplotlib  # Slow to import, and a notebook's summary needs none of it.

    from analysis.report import figures, page, style

    records.claim(folder, NUMBERS)
    found = findings.to_dict()
    records.write(folder / NUMBERS, found)
    frames = {
        "fits": summary.fits_frame(found).reset_index(),
        "multipliers": summary.multipliers_frame(found).reset_index(),
        "gaps": _stacked(found["gaps"]),
        "residuals": _stacked({variant: fit["residuals"] for variant, fit in found["fits"].items()}),
    }
    for name, frame in frames.items():
        write_csv(frame, folder / f"{name}.csv")
    embedded = []
    with matplotlib.rc_context(style.RC), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # The page's tables still show the name.
        for name, caption, figure in figures.draw_all(findings):
            figure.savefig(png := io.BytesIO(), format="png", dpi=200)
            figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
            (folder / f"{name}.png").write_bytes(png.getvalue())
            (folder / f"{name}.pdf").write_bytes(pdf.getvalue())
            embedded.append((name, caption, png.getvalue()))
    # An earlier report's figure must not pass for this one's.
    for name in {draw.__name__ for draw in figures.CAPTIONS} - {name for name, _, _ in embedded}:
        for suffix in ("png", "pdf"):
            (folder / f"{name}.{suffix}").unlink(missing_ok=True)
    records.write_text(folder / PAGE, page.render_page(findings, embedded))
    return folder / PAGE


def _stacked(by_variant: dict[str, list[records.Record]]) -> pd.DataFrame:
    return pd.DataFrame([{"variant": variant, **row} for variant, rows in by_variant.items() for row in rows])
