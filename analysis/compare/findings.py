"""All that an analysis found, and its JSON form."""

import dataclasses
import math
from typing import Any

import numpy as np
import pandas as pd

from analysis.compare.multiplier import Multiplier, along_compute
from analysis.fits.base import Fit
from analysis.sources.runs import Runs
from analysis.sources.selection import Selection
from attnres_jax import records


@dataclasses.dataclass(repr=False)
class Comparison:
    """One variant against the baseline."""

    gaps: pd.DataFrame
    flops: Multiplier | None = None
    seconds: Multiplier | None = None
    lost_pairs: int = 0


@dataclasses.dataclass(repr=False)
class Findings:
    source: Runs
    selection: Selection
    form: str
    variants: list[str]
    baseline: str | None
    fits: dict[str, Fit]
    comparisons: dict[str, Comparison]
    at: float
    warnings: list[str]

    @property
    def multipliers(self) -> dict[str, Multiplier]:
        return {name: comparison.flops for name, comparison in self.comparisons.items() if comparison.flops}

    @property
    def dynamics(self) -> pd.DataFrame:
        """The magnitudes by sublayer at the largest size that has them."""
        lines = self.source.dynamics
        if lines.empty:
            return lines
        sizes = [size for size in self.selection.runs["size"].unique() if size in set(lines["size"])]
        return lines[lines["size"].isin(sizes[-1:]) & lines.variant.isin(self.variants)].dropna(axis=1, how="all")

    def along_compute(self, variant: str, flops: Any) -> pd.DataFrame:
        return along_compute(self.fits[self.baseline or ""], self.fits[variant], np.atleast_1d(flops).astype(float))

    def to_dict(self) -> dict[str, Any]:
        lost = self.selection.lost.reindex(columns=["variant", "size", "seed", "status", "row"])
        return _plain(
            {
                "format": records.FORMAT,
                "form": self.form,
                "flop_convention": self.selection.convention,
                "baseline": self.baseline,
                "fits": {name: self._fit(fit) for name, fit in self.fits.items()},
                "multipliers": {name: self._multiplier(name) for name in self.multipliers},
                "gaps": {name: _rows(c.gaps.drop(columns="error")) for name, c in self.comparisons.items()},
                "scores": self.source.scores.to_dict("records"),
                "lost_runs": lost.to_dict("records"),
                "warnings": self.warnings,
            }
        )

    def _fit(self, fit: Fit) -> dict[str, Any]:
        held_out = fit.held_out
        residuals = fit.cells[["flops", "loss", "predicted"]].assign(residual=fit.cells.loss - fit.cells.predicted)
        return {
            **{name: estimate.value for name, estimate in fit.parameters.items()},
            "intervals": {name: [estimate.low, estimate.high] for name, estimate in fit.parameters.items()},
            "errors": {name: estimate.error for name, estimate in fit.parameters.items()},
            "held_out": held_out and {**held_out._asdict(), "error": held_out.predicted - held_out.measured},
            "optimal": fit.allocation and {"flops": self.at, **fit.allocation.at(self.at)},
            "residuals": _rows(residuals),
        }

    def _multiplier(self, name: str) -> dict[str, Any]:
        def fields(multiplier: Multiplier) -> dict[str, Any]:
            per_size = [
                {"size": size, "value": one.value, "low": one.low, "high": one.high}
                for size, one in multiplier.per_size.items()
            ]
            value, low, high, _ = multiplier.estimate
            rest = {key: getattr(multiplier, key) for key in ("verdict", "method", "seeds_needed")}
            return {"value": value, "low": low, "high": high, **rest, "per_size": per_size}

        comparison = self.comparisons[name]
        return {
            **fields(self.multipliers[name]),
            "at": self.along_compute(name, self.at).to_dict("records")[0],
            "wall_clock": comparison.seconds and fields(comparison.seconds),
            "lost_pairs": comparison.lost_pairs,
        }


def _rows(frame: pd.DataFrame) -> list[dict[str, Any]]:
    return frame.rename_axis("size").reset_index().to_dict("records")


def _plain(value: Any) -> Any:
    """JSON has no NaN and no infinity; both become null."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
