"""The least multiplier that a planned study would detect, for a given noise.

The verdict of `matched.py` and `verdict.py` rests on a few means and mean squares, whose distributions are known. So
those are drawn many times in place of whole studies, and each draw says how large the effect must be to get the
verdict `better`. The tests hold this to the estimator itself.
"""

import dataclasses
import math
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float
from scipy import special

from analysis.compare.baseline_curve import LEAST_SIZES_TO_BEND
from analysis.compare.matched import LEAST_SEED_DOF
from analysis.compare.multiplier import LEAST_SIZES
from analysis.compare.verdict import POWER
from analysis.fits.base import count_distinct
from analysis.fits.estimates import SIGNIFICANCE, Vector, t_quantile
from attnres_jax.base.errors import UserError

type PerDraw = Float[np.ndarray, " _draws"]
type PerDrawAndSize = Float[np.ndarray, "_draws _sizes"]

# The paper's baseline loses 5.7% of about 1.8 nats when its compute grows by a factor of e.
PAPERS_EXPONENT = 0.057
_PAPERS_SLOPE = 0.1
# Its sizes lie about this many nats off their curve.
PAPERS_MISFIT = 0.007
_DRAWS = 20_000
# More sizes than this count as this many, which errs on the side of caution.
_MOST_SIZES = 50


@dataclasses.dataclass(frozen=True)
class Noise:
    """What hides a variant's gain. All but `slope` and `dof` are standard deviations in nats."""

    pair: float
    """Of the gap in loss between the two runs of one size and seed."""

    slope: float
    """The fall of the baseline's loss in nats when its compute grows by a factor of e."""

    misfit: float
    """Of the baseline's sizes about their curve, which blurs the slope."""

    of_size: float = 0.0
    """Of a part of the gap that the seeds of a size share. More seeds do not shrink it."""

    of_seed: float = 0.0
    """Of a part of the gap that a seed has at every size. More sizes do not shrink it."""

    dof: float = math.inf
    """The degrees of freedom on which `pair` was measured. A stated noise counts as exact."""

    is_papers_slope: bool = False
    """Whether the slope is assumed to be that of the paper's curve, and was not measured."""

    @classmethod
    def stated(cls, nats: float) -> Self:
        """Returns the noise of independent runs on the paper's curve, whose losses deviate by `nats` between seeds."""
        if not 0 < nats < math.inf:
            raise UserError(f"The noise must be a positive number of nats, such as 0.005, not {nats}.")
        misfit = math.hypot(PAPERS_MISFIT, nats)
        return cls(pair=math.sqrt(2) * nats, slope=_PAPERS_SLOPE, misfit=misfit, is_papers_slope=True)


class _Draws(NamedTuple):
    """What many studies without an effect would measure, in units of the log multiplier."""

    errors: PerDrawAndSize
    """Each size's mean over its seeds."""

    variances: PerDrawAndSize
    """The variance between each size's seeds. With one seed it is 0, as is the next."""

    shared_variance: PerDraw
    """By how much the mean square between seeds exceeds the residual one."""

    is_shared: Bool[np.ndarray, " _draws"]
    """Whether it does so significantly."""


def detectable_log_multiplier(noise: Noise, flops: Vector, seeds: int, comparisons: int) -> float:
    """Returns the least log multiplier that gets the verdict `better` four times in five, or infinity if none does.

    Args:
        noise: That of the study.
        flops: The baseline's compute at each size. With fewer than three sizes the verdict is that on one gap in loss.
        seeds: The seeds at each size.
        comparisons: The number of variants that the verdict is corrected for.
    """
    # The same draws at every call give the same answer for the same plan.
    random = np.random.default_rng(0)
    if count_distinct(flops) < LEAST_SIZES:
        draws = _draw(random, noise, 1, seeds)
        needed = _needed_at_every_size(draws, seeds, SIGNIFICANCE / comparisons)
    else:
        log_flops = np.sort(np.log(flops))[:: math.ceil(len(flops) / _MOST_SIZES)]
        draws = _draw(random, noise, len(log_flops), seeds)
        pooled = _needed_when_pooled(draws, seeds, _draw_slope_margins(random, noise, log_flops), comparisons)
        needed = np.minimum(pooled, _needed_at_every_size(draws, seeds, SIGNIFICANCE))
    if math.isfinite(noise.dof):
        # A small pilot may have underrated the noise, so each draw has a noise that the pilot leaves possible.
        needed = needed / np.sqrt(random.chisquare(noise.dof, _DRAWS) / noise.dof)
    return float(np.quantile(needed, POWER, method="higher"))


def _draw(random: np.random.Generator, noise: Noise, sizes: int, seeds: int) -> _Draws:
    pair_variance = (noise.pair / noise.slope) ** 2
    size_variance = (noise.of_size / noise.slope) ** 2
    seed_variance = (noise.of_seed / noise.slope) ** 2
    errors = random.normal(0, math.sqrt(size_variance + pair_variance / seeds), (_DRAWS, sizes))
    errors += random.normal(0, math.sqrt(seed_variance / seeds), (_DRAWS, 1))
    if seeds == 1:
        return _Draws(errors, np.zeros_like(errors), np.zeros(_DRAWS), np.zeros(_DRAWS, bool))

    seed_dof = seeds - 1
    residual_dof = (sizes - 1) * seed_dof
    seed_squares = (pair_variance + sizes * seed_variance) * random.chisquare(seed_dof, _DRAWS)
    # This is a chi-square too, and one that may have no degrees of freedom.
    residual_squares = pair_variance * random.gamma(residual_dof / 2, 2, _DRAWS)
    shares_of_sizes = random.dirichlet(np.full(sizes, seed_dof / 2), _DRAWS)
    variances = shares_of_sizes * (seed_squares + residual_squares)[:, None] / seed_dof
    between_seeds = seed_squares / seed_dof
    residual = residual_squares / max(residual_dof, 1)
    is_shared = between_seeds > residual * special.fdtri(seed_dof, max(residual_dof, 1), 1 - SIGNIFICANCE)
    return _Draws(errors, variances, np.maximum(between_seeds - residual, 0), is_shared)


def _draw_slope_margins(random: np.random.Generator, noise: Noise, log_flops: Vector) -> PerDraw:
    """Returns the margin of the baseline's slope, as a share of that slope."""
    sizes = len(log_flops)
    terms_of_curve = 3 if sizes >= LEAST_SIZES_TO_BEND else 2
    dof = sizes - terms_of_curve
    misfits = noise.misfit * np.sqrt(random.chisquare(dof, _DRAWS) / dof)
    errors = misfits / (noise.slope * math.sqrt(sizes * log_flops.var()))
    return t_quantile(sizes - 2 if sizes == LEAST_SIZES_TO_BEND else sizes - 1) * errors


def _needed_when_pooled(draws: _Draws, seeds: int, slope_margins: PerDraw, comparisons: int) -> PerDraw:
    """Returns the effect at which the pooled interval, corrected for the variants, just excludes 1."""
    sizes = draws.errors.shape[1]
    margins = t_quantile(sizes - 1) * np.sqrt(draws.errors.var(axis=1, ddof=1) / sizes)
    if seeds > 1:
        pairs = sizes * seeds
        within_sizes = t_quantile(pairs - sizes) * np.sqrt(draws.variances.mean(axis=1) / pairs)
        quantiles = np.where(draws.is_shared, t_quantile(seeds - 1), t_quantile(max(seeds - 1, LEAST_SEED_DOF)))
        between_seeds = quantiles * np.sqrt(draws.shared_variance / pairs)
        margins = np.max([margins, within_sizes, between_seeds], axis=0)

    # An estimate z has a verdict if z > widening * hypot(margin, slope_margin * z).
    widening = t_quantile(sizes - 1, SIGNIFICANCE / comparisons) / t_quantile(sizes - 1)
    room = np.sqrt(np.maximum(1 - (widening * slope_margins) ** 2, 0))
    with np.errstate(divide="ignore"):
        return widening * margins / room - draws.errors.mean(axis=1)


def _needed_at_every_size(draws: _Draws, seeds: int, significance: float) -> PerDraw:
    """Returns the effect at which each size's own interval excludes 1. No size borrows the variance of another."""
    if seeds == 1:
        return np.full(_DRAWS, math.inf)
    margins = t_quantile(seeds - 1, significance) * np.sqrt(draws.variances / seeds)
    return (margins - draws.errors).max(axis=1)
