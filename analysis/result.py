"""The public face of an analysis."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from analysis.compare.findings import Findings
from analysis.report import tables as summary
from attnres_jax.records import locate

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Analysis:
    """What `analysis.fit` returns. In a notebook it shows its tables and warnings."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings

    @property
    def runs(self) -> pd.DataFrame:
        """The fitted runs, a row each, with columns named by role."""
        return self._findings.selection.runs.reset_index(drop=True)

    @property
    def fits(self) -> pd.DataFrame:
        """A row per variant: each parameter, the ends of its interval, and the held-out error."""
        return summary.fits_frame(self.to_dict())

    @property
    def multipliers(self) -> pd.DataFrame:
        """A row per variant: the pooled multiplier, its interval and verdict, in FLOPs and wall-clock time."""
        return summary.multipliers_frame(self.to_dict())

    @property
    def warnings(self) -> list[str]:
        return list(self._findings.warnings)

    def to_dict(self) -> dict[str, Any]:
        """What `attnres fit --json` prints."""
        return self._findings.to_dict()

    def figures(self) -> dict[str, "Figure"]:
        """The report's figures by name. Only those that the data allow are there."""
        from analysis.report.figures import catalogue as figures  # Matplotlib is slow to import.

        return figures.draw_all(self._findings)

    def save(
        self,
        folder: str | Path,
        *,
        width: float = 6.75,
        names: Mapping[str, str] | None = None,
        colours: Mapping[str, str] | None = None,
    ) -> Path:
        """Writes the report into `folder`, and returns the path of its page."""
        from analysis.report.saving import write_report

        return write_report(self._findings, locate(folder))

    def _repr_html_(self) -> str:
        from analysis.report.page import render_summary

        return render_summary(self._findings)

    def summary(self, *, names: Mapping[str, str] | None = None) -> str:
        """Returns the text that `attnres fit` prints."""
        return "\n\n".join(
            f"{table.title}\n{pd.DataFrame(table.rows, columns=table.header).to_string(index=False)}"
            for table in summary.tables(self._findings)
        )

    def __repr__(self) -> str:
        return "\n\n".join([self.summary(), *(f"warning: {warning}" for warning in self.warnings)])
