"""Comparing one variant with the baseline: pairing its runs, then the multiplier in each of its forms."""

import dataclasses
import math

import numpy as np
import pandas as pd

from analysis.compare import pooled
from analysis.compare.pooled import Arm, Pooled
from analysis.fits.base import Fit, distinct
from analysis.fits.stats import Estimate, Vector

PAIRED = "paired by size and seed"
PAIRED_BY_SIZE = "paired by size"
SEEDS_UNPAIRED = "unpaired seeds, matched by size"
UNPAIRED = "unpaired"


@dataclasses.dataclass
class Multiplier:
    """The baseline's cost of reaching the variant's loss, divided by the variant's cost."""

    estimate: Estimate
    verdict: str
    method: str
    per_size: dict[str, Estimate]
    seeds_needed: int | None  # Only for an inconclusive verdict.


def match(base: pd.DataFrame, variant: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """Log costs and losses side by side (`x` and `x_base`), a row per pair, and how they were paired.

    Where a size has no seed in common, its two means make one pair.
    """
    measures = [name for name in ("flops", "seconds", "loss") if name in base]

    def logs(runs: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
        values = runs[measures].astype(float)
        return np.log(values.where(values > 0)).groupby([runs[key] for key in keys]).mean()

    def side_by_side(keys: list[str]) -> pd.DataFrame:
        return logs(variant, keys).join(logs(base, keys).add_suffix("_base"), how="inner").reset_index()

    by_seed, by_size = side_by_side(["cell", "seed"]), side_by_side(["cell"])
    rest = by_size[~by_size.cell.isin(by_seed.cell)].assign(seed="")
    pairs = pd.concat([by_seed, rest], ignore_index=True).sort_values(["flops_base", "cell", "seed"])
    if len(rest):
        return pairs, SEEDS_UNPAIRED
    return pairs, PAIRED if (pairs.seed != "").all() else PAIRED_BY_SIZE


def compare(base: pd.DataFrame, variant: pd.DataFrame, cost: str) -> Multiplier | None:
    """`cost` is `flops` or `seconds`. None if either arm has it for fewer than three sizes."""
    base, variant = (runs[runs[cost] > 0] for runs in (base, variant))
    pairs, method = match(base, variant)
    cells = pairs.drop(columns="seed").groupby("cell", sort=False).mean()
    if distinct(np.exp(cells[cost])) >= 3:
        return _matched(pairs, cells, cost, method)
    arms = [np.log(runs[[cost, "loss"]].astype(float)).groupby(runs.cell).mean() for runs in (base, variant)]
    if min(distinct(np.exp(arm[cost])) for arm in arms) < 3:
        return None
    result = pooled.pool_unmatched(*(Arm(*arm.to_numpy().T) for arm in arms))
    sizes = sum(map(len, arms))
    return _multiplier(result, UNPAIRED, {}, sizes - 2, (len(base) + len(variant)) / sizes, math.nan)


def _matched(pairs: pd.DataFrame, cells: pd.DataFrame, cost: str, method: str) -> Multiplier:
    result = pooled.pool_matched(
        Arm(cells[f"{cost}_base"].to_numpy(), cells.loss_base.to_numpy()),
        Arm(cells[cost].to_numpy(), cells.loss.to_numpy()),
    )
    alpha = result.alpha
    each = (pairs.loss_base - pairs.loss) / alpha.value - (pairs[cost] - pairs[f"{cost}_base"])
    groups, dof = each.groupby(pairs.cell, sort=False), len(pairs) - len(cells)
    seed_variance = float(np.square(each - groups.transform("mean")).sum() / dof) if dof else math.nan
    errors = np.sqrt(
        seed_variance / groups.size() + ((cells.loss_base - cells.loss) * alpha.error / alpha.value**2) ** 2
    )
    per_size = {
        cell: Estimate.student(value, errors[cell], min(dof, len(cells) - 1)).exp()
        for cell, value in zip(cells.index, result.by_size, strict=True)
    }
    return _multiplier(result, method, per_size, len(cells), len(pairs) / len(cells), seed_variance)


def _multiplier(
    result: Pooled, method: str, per_size: dict[str, Estimate], sizes: int, seeds: float, seed_variance: float
) -> Multiplier:
    needed = pooled.seeds_needed(result, sizes, seeds, seed_variance) if result.verdict == "inconclusive" else None
    return Multiplier(result.log_multiplier.exp(), result.verdict, method, per_size, needed)


def along_compute(base: Fit, variant: Fit, flops: Vector) -> pd.DataFrame:
    """The multiplier from the two fitted curves, with a pointwise band where both are least-squares fits."""
    loss = variant.curve.loss(flops)
    base_flops = base.curve.flops(loss)
    errors, dof = np.full(len(flops), math.nan), 0
    if terms := base.least_squares_terms:
        with np.errstate(all="ignore"):
            log_slope = base.curve.alpha * (1 - base.curve.floor / loss)
            errors = np.sqrt(_gap_variance(base, base_flops, variant, flops)) / log_slope
        dof = min(len(base.ladder), len(variant.ladder)) - terms
    with np.errstate(divide="ignore"):
        logs = np.log(base_flops / flops)
    band = pd.DataFrame([Estimate.student(*point, dof).exp() for point in zip(logs, errors, strict=True)])
    measured = pd.concat([base.ladder.flops, variant.ladder.flops])
    start = max(base.ladder.flops.min(), variant.ladder.flops.min())
    end = min(base.ladder.flops.max(), variant.ladder.flops.max())
    start, end = (measured.min(), measured.max()) if base.ladder.index.equals(variant.ladder.index) else (start, end)
    extrapolated = (flops < start * (1 - 1e-9)) | (flops > end * (1 + 1e-9))
    return band.drop(columns="error").assign(flops=flops, extrapolated=extrapolated)


def _gap_variance(base: Fit, base_flops: Vector, variant: Fit, flops: Vector) -> Vector:
    """Of the difference of two fitted log losses. Noise that the arms share at a size cancels in it."""

    def linearise(fit: Fit, at: Vector) -> tuple[pd.DataFrame, pd.Series, float]:
        terms = fit.least_squares_terms
        influence = np.linalg.pinv(fit.curve.gradient(fit.ladder.flops.to_numpy())[:, :terms], rcond=0)
        weights = pd.DataFrame(fit.curve.gradient(at)[:, :terms] @ influence, columns=fit.ladder.index)
        residuals = np.log(fit.ladder.loss / fit.ladder.predicted)
        return weights, residuals, math.sqrt(np.square(residuals).sum() / (len(residuals) - terms))

    (w, e, s), (v, f, t) = linearise(base, base_flops), linearise(variant, flops)
    variance = s**2 * np.square(w.to_numpy()).sum(axis=1) + t**2 * np.square(v.to_numpy()).sum(axis=1)
    shared = e.index.intersection(f.index)
    if len(shared) > base.least_squares_terms and (norms := np.linalg.norm(e[shared]) * np.linalg.norm(f[shared])):
        variance -= 2 * (e[shared] @ f[shared]) / norms * s * t * (w[shared] * v[shared]).to_numpy().sum(axis=1)
    return np.maximum(variance, 0)


def paired_gaps(base: pd.DataFrame, variant: pd.DataFrame) -> pd.DataFrame:
    """The variant's loss minus the baseline's, in nats, per size, with an interval over seeds."""
    pairs, _ = match(base, variant)
    groups = (np.exp(pairs.loss) - np.exp(pairs.loss_base)).groupby(pairs.cell, sort=False)
    summary = groups.agg(["mean", "sem", "size"])
    estimates = [Estimate.student(mean, error, count - 1) for mean, error, count in summary.to_numpy()]
    gaps = pd.DataFrame(estimates, index=summary.index, columns=Estimate._fields)
    return gaps.assign(pairs=summary["size"], flops=np.exp(pairs.groupby("cell").flops_base.mean()))
