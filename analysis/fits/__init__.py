"""The forms of scaling law. Each takes one variant's runs and returns a `Fit`."""

from collections.abc import Callable

import pandas as pd

from analysis.fits.base import Fit
from analysis.fits.chinchilla import fit_chinchilla
from analysis.fits.curves import fit_floor, fit_power
from analysis.fits.isoflop import fit_isoflop

FORMS: dict[str, Callable[[pd.DataFrame], Fit]] = {
    "power": fit_power,
    "floor": fit_floor,
    "chinchilla": fit_chinchilla,
    "isoflop": fit_isoflop,
}
FORMULAS = {
    "power": "L = A C^-alpha, C in PFLOP/s-days",
    "floor": "L = E + A C^-alpha, C in PFLOP/s-days",
    "chinchilla": "L = E + A / N^alpha + B / D^beta",
    "isoflop": "best L = A C^-alpha, C in PFLOP/s-days; best N ~ C^params_exponent, D ~ C^tokens_exponent",
}
