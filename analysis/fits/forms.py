"""The forms of scaling law that a user can ask for."""

import dataclasses
import enum

import pandas as pd

from analysis.fits.base import Fit, TooFewError, last_checkpoints
from analysis.fits.chinchilla import fit_chinchilla
from analysis.fits.curves import fit_floor, fit_power
from analysis.fits.estimates import Estimate
from analysis.fits.isoflop import fit_isoflop
from attnres_jax.base.errors import UserError


class Form(enum.StrEnum):
    """The shape of a scaling law."""

    POWER = "power"
    """A straight line in logs. It needs three sizes."""

    FLOOR = "floor"
    """A power law above a loss that no compute removes."""

    CHINCHILLA = "chinchilla"
    """A floor and a power law each in parameters and in tokens, for a grid of both."""

    ISOFLOP = "isoflop"
    """Power laws through the best size of each budget."""


FORMULAS = {
    Form.POWER: "L = A C^-alpha, C in PFLOP/s-days",
    Form.FLOOR: "L = E + A C^-alpha, C in PFLOP/s-days",
    Form.CHINCHILLA: "L = E + A / N^alpha + B / D^beta",
    Form.ISOFLOP: "best L = A C^-alpha, C in PFLOP/s-days; best N ~ C^params_exponent, D ~ C^tokens_exponent",
}


@dataclasses.dataclass(frozen=True)
class Law:
    """A form, together with what the user holds fixed in it."""

    form: Form
    floor: float | None = None
    """The value at which E is pinned, or None if E is fitted or absent."""

    tie_exponents: bool = False
    """Whether a Chinchilla law has one exponent for parameters and tokens."""

    def __post_init__(self) -> None:
        if self.floor is not None and self.form not in (Form.FLOOR, Form.CHINCHILLA):
            raise UserError(f"--floor needs --form floor or --form chinchilla: the form {self.form} has no floor.")
        if self.tie_exponents and self.form != Form.CHINCHILLA:
            raise UserError("--tie-exponents sets beta = alpha, so it needs --form chinchilla.")

    @property
    def formula(self) -> str:
        """The law in one line of plain text."""
        parts = [FORMULAS[self.form]]
        if self.floor is not None:
            parts.append(f"E pinned at {self.floor:g}")
        if self.tie_exponents:
            parts.append("beta = alpha")
        return ", ".join(parts)

    def fit(self, runs: pd.DataFrame) -> Fit:
        """Fits the law to the rows of one variant.

        Only a Chinchilla law resamples by run, so the other forms take the last checkpoint of each run. If those are
        too few, they describe all checkpoints and give no intervals.

        Raises:
            TooFewError: The rows have too few sizes for this form.
        """
        if self.form == Form.CHINCHILLA:
            return fit_chinchilla(runs, self.floor, self.tie_exponents)
        finals = last_checkpoints(runs)
        try:
            return self._fit_in_compute(finals)
        except TooFewError:
            if len(finals) == len(runs):
                raise
        fit = self._fit_in_compute(runs)
        fit.parameters = {name: Estimate(estimate.value) for name, estimate in fit.parameters.items()}
        fit.warnings = [f"the law only describes the checkpoints of {len(finals)} run(s), so it has no intervals"]
        return fit

    def _fit_in_compute(self, runs: pd.DataFrame) -> Fit:
        if self.form == Form.FLOOR:
            return fit_floor(runs, self.floor)
        if self.form == Form.ISOFLOP:
            return fit_isoflop(runs)
        return fit_power(runs)
