"""The public face of an analysis."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from analysis.compare.findings import Findings
from analysis.report import frames, latex, plain_text
from analysis.report.fit_json import fit_record
from analysis.report.labels import DisplayNames
from analysis.report.methods import methods
from analysis.report.views import PAGE_WIDTH
from analysis.report.warnings import notes_of, warnings_of
from attnres_jax.base.paths import locate

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Analysis:
    """The laws, multipliers and verdicts of one study or table, as `analysis.fit` returns them.

    Printing it gives the answer in sentences, then its tables and warnings; a notebook shows the same as HTML. Data
    frames and JSON call a variant by its name in the source. Text and figures use its display name, which the
    argument `names` changes.

    Examples:
        >>> import analysis
        >>> print(analysis.fit("paper").summary())
        Block AttnRes is better than PreNorm: its compute multiplier is 1.248 ...
    """

    def __init__(self, findings: Findings) -> None:
        self._findings = findings

    @property
    def runs(self) -> pd.DataFrame:
        """The runs that were used, a row each, with columns named by role: `variant`, `size`, `seed`, `loss`..."""
        return frames.runs_frame(self._findings)

    @property
    def fits(self) -> pd.DataFrame:
        """A row for each fitted variant. It is empty if the data allow no law.

        Each parameter, such as `alpha`, stands with the ends of its 95% interval, `alpha_low` and `alpha_high`.
        `held_out_error` is the largest size's loss as predicted from the others, minus its measured loss.

        Examples:
            >>> import analysis
            >>> print(round(analysis.fit("paper").fits.alpha["prenorm"], 3))
            0.055
        """
        return frames.fits_frame(self._findings)

    @property
    def multipliers(self) -> pd.DataFrame:
        """A row for each variant but the baseline. It is empty if the data allow no law.

        `value`, `low`, `high` and `verdict` are those of the pooled multiplier in FLOPs. The columns `at_*` read it
        at one compute, and `wall_clock_*` give it in seconds where those can be compared.

        Examples:
            >>> import analysis
            >>> analysis.fit("paper").multipliers.value.round(2).to_dict()
            {'block': 1.25, 'full': 1.32, 'mhc_lite': 1.27}
        """
        return frames.multipliers_frame(self._findings)

    @property
    def curves(self) -> pd.DataFrame:
        """The training curves: a row for each logged step of each run, also of one that diverged.

        The columns are `variant`, `size`, `seed`, `step`, `tokens`, `flops`, `loss`, `val_loss` and whatever else
        was logged. A measure that was not logged at a step is NaN. Only a study's folder with its `runs/` has
        curves; for any other source the frame is empty.
        """
        return frames.curves_frame(self._findings)

    @property
    def warnings(self) -> list[str]:
        """What could change a verdict or make the result mislead, a sentence or two each."""
        return warnings_of(self._findings)

    @property
    def notes(self) -> list[str]:
        """What helps to read the result, and changes no verdict."""
        return notes_of(self._findings)

    @property
    def scores(self) -> pd.DataFrame:
        """A row for each of a study's further scores, and each variant but the baseline. It is empty without any.

        `gap_*` is the mean gap over the sizes, and `multiplier_*` the pooled multiplier of a loss that falls with
        compute. `verdict` rests on the `corrected_*` intervals, which hold for all rows at once.
        """
        return frames.scores_frame(self._findings)

    def summary(self, *, names: Mapping[str, str] | None = None, verbose: bool = True) -> str:
        """Returns what `attnres fit --verbose` prints: the answer in sentences, the tables and the notes.

        Args:
            names: What to call variants, such as `{"gate": "Gated residual"}`.
            verbose: If false, it has only the verdicts and one table.
        """
        render = plain_text.render if verbose else plain_text.render_brief
        return render(self._findings, self._names(names))

    def score_summary(self) -> str:
        """Returns what `attnres evaluate` prints of a study: the verdicts on its further scores."""
        return plain_text.render_scores(self._findings, self._names())

    def methods(self, *, names: Mapping[str, str] | None = None) -> str:
        """Returns the report's paragraph on what was trained and how it was fitted.

        Args:
            names: What to call variants.
        """
        return methods(self._findings, self._names(names))

    def to_dict(self) -> dict[str, Any]:
        """Returns what `attnres fit --json` prints, as plain values. A number that the data cannot give is None.

        Examples:
            >>> import analysis
            >>> analysis.fit("paper").to_dict()["multipliers"]["full"]["verdict"]
            'better'
        """
        return fit_record(self._findings).to_stored_json()

    def to_latex(self, *, width: float = PAGE_WIDTH, names: Mapping[str, str] | None = None) -> str:
        """Returns the headline table as a `tabular` that needs the package booktabs.

        It holds the multipliers. If there are none it holds the gaps in loss, and without a baseline the fits.

        Args:
            width: The room in inches. Below 5 the table is stacked and set in smaller type, to fit one column.
            names: What to call variants. Like all names they are escaped, and print as they are written.

        Raises:
            attnres_jax.UserError: Nothing was compared or fitted.

        Examples:
            >>> import analysis
            >>> "Ours" in analysis.fit("paper").to_latex(names={"block": "Ours"})
            True
        """
        return latex.to_latex(self._findings, self._names(names), width)

    def figures(
        self,
        *,
        width: float = PAGE_WIDTH,
        names: Mapping[str, str] | None = None,
        colours: Mapping[str, str] | None = None,
    ) -> dict[str, "Figure"]:
        """Draws the report's figures, under the `rcParams` that hold at the call.

        Args:
            width: In inches. A paper's column has about 3.25, and its page 6.75. Text keeps its size.
            names: What to call variants.
            colours: Matplotlib colours for variants, such as `{"block": "teal"}`.

        Returns:
            The figures that the data allow, by name. Their `savefig` embeds TrueType fonts.

        Raises:
            attnres_jax.UserError: The width, a colour or a variant's name is not valid.
        """
        # Matplotlib is slow to import, and the text needs none of it.
        from analysis.report.figures.gallery import draw_figures
        from analysis.report.figures.style import Look

        return draw_figures(self._findings, Look(self._findings.variants, width, names, colours))

    def save(
        self,
        folder: str | Path,
        *,
        width: float = PAGE_WIDTH,
        names: Mapping[str, str] | None = None,
        colours: Mapping[str, str] | None = None,
    ) -> Path:
        """Writes the report: a page, each figure as PNG and PDF, and the numbers as JSON, CSV and LaTeX.

        Args:
            folder: A path or a URL. It must be new, empty, or hold an earlier report.
            width: That of the figures, in inches.
            names: What to call variants.
            colours: Matplotlib colours for variants.

        Returns:
            The path of the page, `index.html`.

        Raises:
            attnres_jax.UserError: The folder holds something else, or an argument is not valid.
        """
        from analysis.report.figures.style import Look
        from analysis.report.report_folder import write_report

        look = Look(self._findings.variants, width, names, colours)
        return write_report(self._findings, locate(folder), look)

    def _names(self, chosen: Mapping[str, str] | None = None) -> DisplayNames:
        return DisplayNames(self._findings.variants, chosen)

    def _repr_html_(self) -> str:
        from analysis.report.report_folder import render_summary

        return render_summary(self._findings, self._names())

    def __repr__(self) -> str:
        warnings = [plain_text.wrap(f"warning: {warning}") for warning in self.warnings]
        return "\n\n".join([self.summary(), *warnings])
