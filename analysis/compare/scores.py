"""Each variant against the baseline on every further score of a study.

A score that is a loss, and falls with compute, gets a multiplier as the main loss does. Any other gets its mean gap
over the sizes. Verdicts are corrected for all scores and variants together, as one of twenty would pass by chance.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from analysis.compare.comparison import Comparison, multiplier_in
from analysis.compare.matched import margin_of_mean_gap
from analysis.compare.multiplier import Multiplier
from analysis.compare.pairs import VariantRuns, estimate_gaps, pair_up
from analysis.compare.record import Interval, ScoreComparison
from analysis.compare.verdict import BY_SIGN_OF_GAIN, Bias, corrected
from analysis.fits.estimates import Estimate, Line
from analysis.sources.names import listing
from analysis.sources.run_table import LossUnit, Runs
from analysis.sources.scores import Score, scores_among

# The harness's metrics that count right answers, to which a task's chance applies.
_SHARES_OF_RIGHT_ANSWERS = ("acc", "exact_match", "pass@", "pass_at")
# A share is at chance unless it lies this many standard errors of a guess above it.
_ERRORS_ABOVE_CHANCE = 2


class ScoreFindings(NamedTuple):
    comparisons: list[ScoreComparison]

    left_out: list[str]
    """A sentence for each corpus or task whose scores cannot be compared."""


def compare_scores(
    source: Runs, runs: pd.DataFrame, baseline: str, comparisons: Mapping[str, Comparison], has_law: bool
) -> ScoreFindings:
    """Compares the scores that all `runs` have, and were given in the same way.

    Args:
        source: What was read.
        runs: The finished runs.
        baseline: The variant that the others are compared with.
        comparisons: Those of the main loss, by variant.
        has_law: Whether the sizes form a ladder on which to read multipliers.
    """
    scores = [score for score in scores_among(runs) if runs[score.header].notna().any()]
    # A corpus's loss and its bits per byte are one score in two units.
    scores = [score for score in scores if score.measure != "loss" or Score(score.name, "bpb") not in scores]
    faults = {score: _fault(source, runs, score) for score in scores}
    sound = [score for score in scores if faults[score] is None]

    found = []
    for score in sound:
        scored = runs.assign(loss=runs[score.header])
        for variant, comparison in comparisons.items():
            sides = scored[scored.variant == baseline], scored[scored.variant == variant]
            if sides[0].cell.isin(sides[1].cell).any():
                wants_multiplier = has_law and comparison.flops is not None
                found.append(_compare(score, *sides, len(sound) * len(comparisons), comparison.bias, wants_multiplier))
    return ScoreFindings(found, list(dict.fromkeys(fault for fault in faults.values() if fault)))


def _fault(source: Runs, runs: pd.DataFrame, score: Score) -> str | None:
    lacking = runs[runs[score.header].isna()]
    settings = score.settings(runs)
    if len(lacking):
        cause = f"{len(lacking)} of {len(runs)} runs lack them ({_places(source, lacking)})"
    elif settings.nunique() > 1:
        others = runs[settings != settings.mode().iloc[0]]
        cause = f"{len(others)} of {len(runs)} runs had other text or settings ({_places(source, others)})"
    elif score.is_higher_better(runs) is None:
        cause = "they do not say whether more is better"
    else:
        return None
    return f"The scores on {score.name} are not compared, as {cause}. `attnres evaluate STUDY_DIR` scores all alike."


def _places(source: Runs, runs: pd.DataFrame) -> str:
    return listing((source.place(run) for _, run in runs.iterrows()), 3)


def _compare(
    score: Score, baseline: pd.DataFrame, variant: pd.DataFrame, count: int, bias: Bias, wants_multiplier: bool
) -> ScoreComparison:
    higher_is_better = bool(score.is_higher_better(baseline))
    gap, dof = _mean_gap(baseline, variant)
    corrected_gap = corrected(gap, dof, count)
    sign_of_gain = corrected_gap.sign if higher_is_better else -corrected_gap.sign

    multiplier = _multiplier(baseline, variant, count) if wants_multiplier and score.unit != LossUnit.SCORE else None
    if multiplier is not None:
        sign_of_gain = corrected(multiplier.evidence.pooled, multiplier.evidence.dof, count).sign

    at_chance = is_at_chance(score, pd.concat([baseline, variant]))
    has_verdict = not (at_chance or math.isnan(gap.low))
    return ScoreComparison(
        score=score.header,
        label=score.label(baseline),
        variant=variant.variant.iloc[0],
        unit=score.unit,
        higher_is_better=higher_is_better,
        baseline_value=baseline.groupby("cell").loss.mean().mean(),
        gap=Interval.of(gap),
        corrected_gap=Interval.of(corrected_gap),
        multiplier=Interval.of(multiplier.estimate) if multiplier else None,
        corrected_multiplier=Interval.of(multiplier.corrected) if multiplier else None,
        at_chance=at_chance,
        verdict=bias.allow(BY_SIGN_OF_GAIN[sign_of_gain]) if has_verdict else None,
    )


def _mean_gap(baseline: pd.DataFrame, variant: pd.DataFrame) -> tuple[Estimate, float]:
    """Returns the variant's score minus the baseline's, as a mean over the sizes, and its degrees of freedom."""
    sizes = pair_up(VariantRuns.of(baseline, "flops"), VariantRuns.of(variant, "flops"))
    gaps = estimate_gaps(sizes)
    if len(sizes) == 1:
        return gaps[0]
    mean = float(np.mean([gap.estimate.value for gap in gaps]))
    return Estimate.within(mean, margin_of_mean_gap(sizes), len(sizes) - 1), len(sizes) - 1


def _multiplier(baseline: pd.DataFrame, variant: pd.DataFrame, count: int) -> Multiplier | None:
    """It is None unless the baseline's score clearly falls with compute."""
    if not min(baseline.loss.min(), variant.loss.min()) > 0:
        return None
    by_size = np.log(baseline.groupby("cell")[["flops", "loss"]].mean())
    if Line(by_size.flops.to_numpy(), by_size.loss.to_numpy()).slope.sign != -1:
        return None
    multiplier = multiplier_in("flops", baseline, variant, count)
    return multiplier if multiplier and math.isfinite(multiplier.estimate.value) else None


def is_at_chance(score: Score, runs: pd.DataFrame) -> bool:
    """Tells whether no variant is better than a guess, even at the largest size. `loss` must hold the score."""
    chance, questions = (score.cells(runs, fact).max() for fact in ("chance", "questions"))
    if not score.measure.startswith(_SHARES_OF_RIGHT_ANSWERS) or pd.isna(chance):
        return False
    largest = runs[runs.cell == runs.sort_values("flops").cell.iloc[-1]]
    error = math.sqrt(chance * (1 - chance) / questions)
    return bool(largest.groupby("variant").loss.mean().max() <= chance + _ERRORS_ABOVE_CHANCE * error)
