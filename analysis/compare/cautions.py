"""The warnings that go with a comparison: what could have biased it, and what its headline leaves out."""

import math
from collections.abc import Mapping, Sequence

from analysis.compare.alternatives import Alternative, verdict_of
from analysis.compare.baseline_curve import LEAST_SIZES_TO_BEND
from analysis.compare.comparison import Comparison
from analysis.compare.lengths import Lengths
from analysis.compare.multiplier import Multiplier
from analysis.compare.outliers import Outlier
from analysis.compare.pairs import Pairing
from analysis.compare.tuning import Effort, Shortfall
from analysis.compare.verdict import Verdict
from analysis.fits.stats import Estimate
from analysis.sources.names import listing

_SEEDS_TO_MEASURE_LUCK = 3


def about_comparison(comparison: Comparison, baseline: str) -> list[str]:
    """Returns sentences that are meant to follow the variant's name and a colon."""
    cautions = []
    untuned = [difference for difference in comparison.differences if not difference.is_tuned]
    if untuned:
        cautions.append(f"it also differs from {baseline} in {listing(untuned, 20)}, which may explain the gap.")
    if comparison.lost_pairs:
        cautions.append(f"it lost {comparison.lost_pairs} pair(s), of which one run has no usable loss.")
    if comparison.without_outliers:
        cautions.append(_with_and_without(comparison, comparison.without_outliers))
    if comparison.flops:
        cautions += _about_multiplier(comparison.flops, baseline)
        cautions += _about_sizes(comparison, comparison.flops)
    return cautions


def about_outlier(outlier: Outlier) -> str:
    """Returns a sentence that names the run."""
    seed = f", seed {outlier.seed}" if outlier.seed else ""
    return (
        f"Outlier: {outlier.place} ({outlier.variant}, size {outlier.size}{seed}) has the loss {outlier.loss:.4f} "
        f"where about {outlier.expected:.4f} was expected. It is kept."
    )


def about_effort(efforts: Mapping[str, Effort], baseline: str) -> list[str]:
    """Returns a sentence on the variants that had more or fewer trials than the baseline, if any did."""
    own = efforts[baseline].trials
    unequal = [f"{name} had {effort.trials}" for name, effort in efforts.items() if effort.trials != own]
    if not unequal:
        return []
    return [
        f"Tuning effort is unequal, which favours the arm with more: {baseline} had {own} trial(s), "
        f"but {listing(unequal, 20)}."
    ]


def about_shortfall(shortfall: Shortfall) -> str:
    """Says that a verdict may describe a badly chosen value, and not the variant."""
    return (
        f"{shortfall.variant}: at {shortfall.size} the winning trial reached {shortfall.trial_loss:.4f}, but the "
        f"reported runs a median of {shortfall.median_loss:.4f}. Training is unstable at the chosen values, so the "
        "verdict holds only for those. Tune again with more `tuning.seeds`."
    )


def about_ties(comparison: Comparison, alternatives: Sequence[Alternative]) -> list[str]:
    """Names the values that tied with the chosen ones at every size, and would have given another verdict."""
    decisive = [
        f"{one.verdict} if {one.arm} had {one.neighbour.setting} {listing(one.neighbour.values, 3)}"
        for one in alternatives
        if one.neighbour.ties == one.neighbour.sizes and one.verdict not in (None, verdict_of(comparison))
    ]
    if not decisive:
        return []
    return [f"the verdict hangs on a tie in tuning. It would be {'; '.join(decisive)}."]


def about_lengths(lengths: Lengths) -> list[str]:
    """Says if the multiplier depends on the length of training."""
    trend = lengths.trend
    if not trend.sign:
        return []
    direction = "rises" if trend.sign > 0 else "falls"
    return [f"the multiplier {direction} with the length of training, so the headline holds for its own horizon only."]


def _with_and_without(comparison: Comparison, cleaned: Comparison) -> str:
    count = len(comparison.outliers)
    if comparison.flops and cleaned.flops:
        return (
            f"the multiplier is {_with_verdict(comparison.flops)}, with {count} outlier(s), "
            f"and {_with_verdict(cleaned.flops)}, without."
        )
    changes = []
    for size in dict.fromkeys(outlier.size for outlier in comparison.outliers):
        changes.append(f"at {size} is {_gap_at(comparison, size)} with them and {_gap_at(cleaned, size)} without")
    too_few = " Without them too few sizes remain for a multiplier." if comparison.flops else ""
    return f"there are {count} outlier(s). The gap in loss {listing(changes)}.{too_few}"


def _with_verdict(multiplier: Multiplier) -> str:
    return f"{multiplier.estimate.show('.3f')}, {multiplier.verdict}"


def _gap_at(comparison: Comparison, size: str) -> str:
    if size not in comparison.gaps.index:
        return "unknown"
    gap = comparison.gaps.loc[size]
    return Estimate(gap.value, gap.low, gap.high).show("+.4f")


def _about_multiplier(multiplier: Multiplier, baseline: str) -> list[str]:
    if math.isnan(multiplier.estimate.value):
        return ["there is no multiplier, as the loss does not fall with compute."]
    cautions = []
    is_matched = multiplier.method != Pairing.SIZES_DIFFER
    if multiplier.method in (Pairing.SEEDS_DIFFER, Pairing.SIZES_DIFFER):
        cautions.append(f"the interval is unpaired, as its sizes or seeds do not match those of {baseline}.")
    if is_matched and multiplier.sizes >= LEAST_SIZES_TO_BEND and not multiplier.local_slope:
        cautions.append(f"the bend of {baseline}'s curve is not identified, so all sizes are read at one slope.")
    if multiplier.trend_sign:
        smallest, largest = multiplier.ends
        direction = "rises" if multiplier.trend_sign > 0 else "falls"
        cautions.append(
            f"the multiplier {direction} with size, from {smallest.show('.2f')} to {largest.show('.2f')} "
            "on its trend line. The pooled value is only its mean over these sizes."
        )
    if multiplier.shared_seed_effect:
        has_enough_seeds = multiplier.seeds >= _SEEDS_TO_MEASURE_LUCK
        consequence = "which widens the interval" if has_enough_seeds else "and the interval may be too narrow"
        cautions.append(
            f"a seed that favours it at one size does so at the others too, {consequence}. "
            "More seeds, or other seeds at each size, would help."
        )
    if multiplier.verdict == Verdict.INCONCLUSIVE and multiplier.evidence.pooled.sign and not any(multiplier.survivors):
        cautions.append(
            f"the 95% interval excludes 1, but one of {multiplier.comparisons} variants can do that by chance. "
            f"Corrected for their number, the multiplier is {multiplier.corrected.show('.3f')}."
        )
    return cautions


def _about_sizes(comparison: Comparison, multiplier: Multiplier) -> list[str]:
    """The two have one interval, so only the arms' costs can set a size's gap and its multiplier apart."""
    disputed = []
    for size, log_multiplier in multiplier.evidence.by_size.items():
        if size in comparison.gaps.index:
            gap = comparison.gaps.loc[size]
            if Estimate(gap.value, gap.low, gap.high).sign != -log_multiplier.sign:
                disputed.append(size)
    if not disputed or not multiplier.evidence.slopes:
        return []
    return [
        f"the gap in loss and the multiplier disagree at {listing(disputed)}, "
        "because the arms' FLOPs differ there and only the multiplier counts them."
    ]
