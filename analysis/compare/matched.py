"""The compute multiplier for variants that share their sizes. docs/explanations/statistics.md derives and tests it.

Each size gives one log multiplier: the distance in log cost that the baseline needs to close the gap in loss, minus
what the variant spent beyond the baseline. The pooled value is their mean.

Its interval is the widest of three, since each guards against a case that fools the others:

- The scatter between sizes. It alone sees what the seeds of a size share, such as a slightly wrong learning rate.
- The scatter between the seeds of a size. A few sizes can agree by chance, more closely than their seeds allow.
- The scatter between the seeds' means over all sizes. A seed's effect can carry over from one size to the next.

The uncertainty of the baseline's slope is added to that. A *margin* is half the width of a 95% interval.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from analysis.compare.baseline_curve import LEAST_SIZES_TO_BEND, Distances, distances_on_a_grid, measure_distances
from analysis.compare.pairs import Size, estimate_gaps
from analysis.compare.verdict import Evidence, Trend
from analysis.fits.estimates import ROUNDING, SIGNIFICANCE, Estimate, Line, Vector, t_quantile

# A trend must be this clear before the scatter is measured about it. At 5%, chance trends cost coverage.
_CLEAR_TREND = 0.01
# On one degree of freedom, an interval that allows for a shared seed effect would seldom say anything. So two
# seeds count as three, unless they show such an effect.
LEAST_SEED_DOF = 2


def estimate_matched(sizes: Sequence[Size], grid: Mapping[str, float] | None = None) -> Evidence:
    """Estimates the log multiplier from three or more sizes. `grid` has their log tokens per parameter, on a grid."""
    baseline_cost = np.array([size.baseline.log_cost.mean() for size in sizes])
    variant_cost = np.array([size.variant.log_cost.mean() for size in sizes])
    baseline_loss = np.array([np.log(size.baseline.loss).mean() for size in sizes])
    variant_loss = np.array([np.log(size.variant.loss).mean() for size in sizes])
    if grid:
        ratios = np.array([grid[size.name] for size in sizes])
        mean_cost = (baseline_cost + variant_cost) / 2
        mean_loss = (baseline_loss + variant_loss) / 2
        distances = distances_on_a_grid(mean_cost, ratios, mean_loss, baseline_loss - variant_loss)
    else:
        distances = measure_distances(baseline_cost, baseline_loss, variant_cost, variant_loss)
    if distances is None:
        return Evidence(by_size={size.name: Estimate(math.nan) for size in sizes})

    extra_costs = variant_cost - baseline_cost
    line = Line(variant_cost, distances.values - extra_costs)
    loss_per_log_cost = distances.slopes * np.array([_typical_loss(size) for size in sizes])
    seeds = _measure_seed_noise(sizes, loss_per_log_cost)
    slope_margin = _margin_from_slope(distances)
    pooled, variance_from_seeds = _pool(line, seeds, slope_margin)
    names = [size.name for size in sizes]
    return Evidence(
        pooled=pooled,
        dof=len(sizes) - 1,
        trend=_trend(line, seeds, distances, loss_per_log_cost),
        by_size=dict(zip(names, _by_size(sizes, distances, extra_costs, loss_per_log_cost), strict=True)),
        slopes=dict(zip(names, distances.slopes.tolist(), strict=True)),
        local_slope=distances.is_local,
        variance_from_seeds=variance_from_seeds,
        slope_margin=slope_margin,
        shared_seed_effect=seeds.is_shared,
    )


def margin_of_mean_gap(sizes: Sequence[Size]) -> float:
    """Returns the margin of the mean of the sizes' gaps: the widest of the three, for gaps that need no slope."""
    gaps = np.array([size.variant.loss.mean() - size.baseline.loss.mean() for size in sizes])
    between_sizes = t_quantile(len(sizes) - 1) * math.sqrt(gaps.var(ddof=1) / len(sizes))
    return max(between_sizes, _measure_seed_noise(sizes, np.ones(len(sizes))).margin_of_mean)


def _typical_loss(size: Size) -> float:
    """Returns the loss that turns a size's gap into its gap in log loss: the logarithmic mean of the two variants."""
    baseline = size.baseline.loss.mean()
    return float(baseline * special.exprel(np.log(size.variant.loss.mean() / baseline)))


class _SeedNoise(NamedTuple):
    """What the seeds say about the noise in the sizes' log multipliers. With one seed, all of it is zero."""

    variances: Vector
    """The variance of each size's log multiplier."""

    dof: int
    """The degrees of freedom of those variances, together."""

    shared_margin: float = 0.0
    """The margin of the pooled value that is due to an effect which a seed has at all sizes."""

    is_shared: bool = False
    """Whether that effect is significant."""

    def margin(self, weights: Vector, significance: float = SIGNIFICANCE) -> float:
        """Returns the margin of a weighted sum of the sizes, if the seeds of each are its only noise."""
        if self.dof == 0:
            return 0.0
        return t_quantile(self.dof, significance) * math.sqrt(weights**2 @ self.variances)

    @property
    def margin_of_mean(self) -> float:
        """The least margin that the seeds allow the mean over sizes to have."""
        equal_weights = np.full(len(self.variances), 1 / len(self.variances))
        return max(self.margin(equal_weights), self.shared_margin)


def _measure_seed_noise(sizes: Sequence[Size], loss_per_log_cost: Vector) -> _SeedNoise:
    scatters = [size.scatter(rate) for size, rate in zip(sizes, loss_per_log_cost, strict=True)]
    dofs = np.array([scatter.dof for scatter in scatters])
    if dofs.sum() == 0:
        return _SeedNoise(np.zeros(len(sizes)), dof=0)
    in_loss = np.array([scatter.variance for scatter in scatters])
    has_seeds = dofs > 0
    in_loss[~has_seeds] = np.average(in_loss[has_seeds], weights=dofs[has_seeds])
    pairs = np.array([size.pairs for size in sizes])
    shared_margin, is_shared = _measure_seed_effect(sizes, loss_per_log_cost)
    return _SeedNoise(in_loss / loss_per_log_cost**2 / pairs, int(dofs.sum()), shared_margin, is_shared)


def _measure_seed_effect(sizes: Sequence[Size], loss_per_log_cost: Vector) -> tuple[float, bool]:
    """A two-way analysis of variance, of sizes by seeds. Returns the seeds' margin, and whether it is significant."""
    deviations_by_seed = collections.defaultdict(list)
    dof_within_sizes = 0
    for size, rate in zip(sizes, loss_per_log_cost, strict=True):
        if len(size.seeds) < 2:
            continue
        baseline, variant = size.charged_losses(rate)
        log_multipliers = (baseline - variant) / rate
        for seed, deviation in zip(size.seeds, log_multipliers - log_multipliers.mean(), strict=True):
            deviations_by_seed[seed].append(deviation)
        dof_within_sizes += len(size.seeds) - 1

    seed_dof = len(deviations_by_seed) - 1
    residual_dof = dof_within_sizes - seed_dof
    if seed_dof < 1 or residual_dof < 1:  # Each size has seeds of its own, so there is nothing to share.
        return 0.0, False
    deviations = np.concatenate(list(deviations_by_seed.values()))
    seed_squares = sum(sum(own) ** 2 / len(own) for own in deviations_by_seed.values())
    between_seeds = seed_squares / seed_dof
    residual = max((deviations @ deviations - seed_squares) / residual_dof, ROUNDING**2)

    shared_variance = max(between_seeds - residual, 0) / len(deviations)
    is_significant = bool(special.fdtrc(seed_dof, residual_dof, between_seeds / residual) < SIGNIFICANCE)
    dof = seed_dof if is_significant else max(seed_dof, LEAST_SEED_DOF)
    return t_quantile(dof) * math.sqrt(shared_variance), is_significant


def _margin_from_slope(distances: Distances) -> float:
    count = len(distances.values)
    slope_error = float(np.linalg.norm(distances.slope_errors @ distances.values / count))
    # A bend through four sizes leaves one residual to judge it by, which calls for more caution.
    is_barely_checked = distances.is_local and count == LEAST_SIZES_TO_BEND
    return t_quantile(count - 2 if is_barely_checked else count - 1) * slope_error


def _pool(line: Line, seeds: _SeedNoise, slope_margin: float) -> tuple[Estimate, float]:
    """Returns the mean log multiplier, and the part of its variance that more seeds would shrink."""
    count = len(line.y)
    if count >= LEAST_SIZES_TO_BEND and _has_clear_trend(line, seeds):
        # A steady change with size is no noise. The mean over these sizes is known better than their spread suggests.
        variance_between = line.residual_variance / count
        margin_between = t_quantile(line.dof) * math.sqrt(variance_between)
    else:
        variance_between = float(line.y.var(ddof=1)) / count
        margin_between = t_quantile(count - 1) * math.sqrt(variance_between)
    noise_margin = max(margin_between, seeds.margin_of_mean)
    pooled = Estimate.within(float(line.y.mean()), math.hypot(noise_margin, slope_margin), count - 1)

    # With one seed, nothing tells the seeds' noise from the sizes' own, and all of it is put down to the seeds.
    variance_of_sizes = max(variance_between - seeds.variances.sum() / count**2, 0) if seeds.dof else 0.0
    noise_variance = (noise_margin / t_quantile(count - 1)) ** 2
    return pooled, noise_variance - variance_of_sizes


def _has_clear_trend(line: Line, seeds: _SeedNoise) -> bool:
    about_the_line = t_quantile(line.dof, _CLEAR_TREND) * line.slope.error
    margin = max(about_the_line, seeds.margin(line.slope_weights, _CLEAR_TREND))
    return abs(line.slope.value) > margin + ROUNDING


def _slope_margins(distances: Distances) -> np.ndarray:
    """Returns the margins of the baseline's slopes as shares of them, with a row for each source of error."""
    sizes = len(distances.values)
    dof = sizes - 2 if distances.is_local else sizes - 1
    return t_quantile(dof) * distances.slope_errors


def _trend(line: Line, seeds: _SeedNoise, distances: Distances, loss_per_log_cost: Vector) -> Trend:
    count = len(line.y)
    level_and_rise_weights = np.stack([np.full(count, 1 / count), line.slope_weights], axis=1)

    # The same noise in the loss is more noise in the multiplier where the curve is flat.
    noisiness = 1 / loss_per_log_cost**2 if distances.is_local else np.ones(count)
    leverages = 1 / count + line.slope_weights * (line.x - line.x.mean())
    noisiness *= line.dof / ((1 - leverages) @ noisiness)
    shape = level_and_rise_weights.T @ (noisiness[:, None] * level_and_rise_weights)
    spreads = np.sqrt(np.diag(shape))
    about_the_line = t_quantile(line.dof) * math.sqrt(line.residual_variance) * spreads
    margins = np.maximum(about_the_line, [seeds.margin_of_mean, seeds.margin(line.slope_weights)])
    from_the_noise = shape * np.outer(margins / spreads, margins / spreads)

    # An error in the baseline's slope moves all sizes together, and one in its bend tilts them.
    from_the_curve = (_slope_margins(distances) * distances.values) @ level_and_rise_weights
    return Trend(
        centre=float(line.x.mean()),
        level=float(line.y.mean()),
        rise=line.slope.value,
        squared_margins=from_the_noise + from_the_curve.T @ from_the_curve,
        dof=line.dof,
        span=(float(line.x.min()), float(line.x.max())),
    )


def _by_size(
    sizes: Sequence[Size], distances: Distances, extra_costs: Vector, loss_per_log_cost: Vector
) -> list[Estimate]:
    """Turns the interval of each size's gap into one of its log multiplier."""
    slope_margins = np.linalg.norm(_slope_margins(distances), axis=0)
    estimates = []
    for index, (gap, dof) in enumerate(estimate_gaps(sizes, loss_per_log_cost)):
        value = float(distances.values[index] - extra_costs[index])
        if dof == 0:
            estimates.append(Estimate(value))
            continue
        rate = loss_per_log_cost[index]
        low, high = _allow_for_slope(-gap.value / rate, (gap.high - gap.value) / rate, slope_margins[index])
        error = (high - low) / 2 / t_quantile(dof)
        estimates.append(Estimate(value, float(low - extra_costs[index]), float(high - extra_costs[index]), error))
    return estimates


def _allow_for_slope(distance: float, margin: float, slope_margin: float) -> tuple[float, float]:
    """Widens `distance` plus or minus `margin` for a slope that is uncertain by the share `slope_margin`.

    No slope can turn a gain into a loss. So the end that faces zero is Fieller's, which keeps the sign of the gap's.
    """
    size = abs(distance)
    far = size + math.hypot(margin, slope_margin * size)
    excess = size**2 - margin**2
    near = excess / (size + math.sqrt(margin**2 + min(slope_margin, 1) ** 2 * excess))
    return (near, far) if distance >= 0 else (-far, -near)
