"""What goes with an answer: warnings of what could change a verdict, and notes that only help to read it."""

import math
from collections.abc import Mapping, Sequence

import pandas as pd

from analysis.compare.alternatives import verdict_of
from analysis.compare.assemble import fit_each
from analysis.compare.baseline_curve import LEAST_SIZES_TO_BEND
from analysis.compare.comparison import Comparison
from analysis.compare.findings import Findings
from analysis.compare.horizons import Lengths
from analysis.compare.multiplier import Multiplier
from analysis.compare.pairs import Pairing
from analysis.compare.record import Alternative, Effort, Outlier
from analysis.compare.scores import is_at_chance
from analysis.compare.trial_summary import Shortfall
from analysis.compare.verdict import Verdict
from analysis.fits.estimates import Estimate
from analysis.fits.forms import Form
from analysis.sources import versions
from analysis.sources.names import listing
from analysis.sources.rows.values import SIX_ND
from analysis.sources.scores import scores_among

_TRACED = "traced"


def warnings_of(findings: Findings) -> list[str]:
    """Returns whole sentences on everything that could change a verdict, or make the numbers mislead."""
    warnings = [*findings.source.notices, *findings.source.warnings, *findings.selection.warnings]
    warnings += findings.scores.left_out
    for score in scores_among([findings.source.provenance.get("loss", "")]):
        if is_at_chance(score, findings.selection.runs):
            warnings.append(f"{score.header} is at chance even at the largest size, so its gaps say nothing.")
    if findings.baseline is None and len(findings.variants) > 1:
        warnings.append(f"No multipliers: name the baseline with --baseline, from {listing(findings.variants)}.")
    if findings.wants_a_law and not findings.source.is_score:
        warnings += _about_fits(findings)
    tuning = findings.tuning
    if tuning and tuning.efforts and findings.baseline is not None:
        warnings += _about_effort(tuning.efforts, findings.baseline)
        warnings += map(_about_shortfall, tuning.shortfalls)
    warnings += map(_about_outlier, findings.outliers)
    if findings.baseline is None or not findings.comparisons:
        return warnings + _about_laws_without_outliers(findings)
    if findings.selection.has_checkpoints:
        warnings.append("The checkpoints of a run are correlated, so variants are compared at each run's last one.")
    for variant in findings.comparisons:
        warnings += [f"{variant}: {warning}" for warning in _about_variant(findings, variant, findings.baseline)]
    return warnings


def notes_of(findings: Findings) -> list[str]:
    """Returns whole sentences on what the verdicts already allow for, or what has no bearing on them."""
    notes = [*findings.source.notes, *_about_surfaces(findings)]
    for variant, multiplier in findings.multipliers.items():
        own = _notes_on_multiplier(multiplier, findings.baseline) + _about_sizes(
            findings.comparisons[variant], multiplier
        )
        if variant in findings.lengths:
            own += _about_lengths(findings.lengths[variant])
        notes += [f"{variant}: {note}" for note in own]
    return notes


def on_missing_law(findings: Findings) -> str | None:
    """Says why no variant has a law, if none has."""
    if findings.fits:
        return None
    sentence = f"There is no scaling law and no multiplier: {findings.refusals[findings.variants[0]]}."
    has_gaps = any(len(comparison.gaps) for comparison in findings.comparisons.values())
    return f"{sentence} The gaps in {findings.source.measure} are given instead." if has_gaps else sentence


def _about_fits(findings: Findings) -> list[str]:
    if not findings.fits:  # The answer says so.
        return []
    warnings = [f"{name}: {warning}." for name, fit in findings.fits.items() for warning in fit.warnings]
    for reason in dict.fromkeys(findings.refusals.values()):
        refused = [name for name, own_reason in findings.refusals.items() if own_reason == reason]
        warnings.append(f"Not fitted: {listing(refused)}: {reason}.")
    return warnings


def _about_surfaces(findings: Findings) -> list[str]:
    """Variants of one study tend to leave the same parameters open, so one sentence says so for all."""
    if findings.form == Form.CHINCHILLA:  # They are the fits.
        return []
    warnings = []
    doubtful = [name for name, fit in findings.surfaces.items() if fit.warnings]
    if doubtful:
        clauses = "; ".join(findings.surfaces[doubtful[0]].warnings)
        others = f" That of {listing(doubtful[1:])} is in doubt too." if doubtful[1:] else ""
        warnings.append(f"L(N, D) of {doubtful[0]}: {clauses}.{others}")
    if refusals := findings.surface_refusals:
        warnings.append(f"No L(N, D) for {listing(refusals)}: {next(iter(refusals.values()))}.")
    return warnings


def _about_laws_without_outliers(findings: Findings) -> list[str]:
    """Where no comparison shows the result without an outlier, the law without it is given."""
    runs = findings.selection.runs.drop(index=[outlier.label for outlier in findings.outliers], errors="ignore")
    touched = [outlier.variant for outlier in findings.outliers if outlier.variant in findings.fits]
    refits, _ = fit_each({name: runs[runs.variant == name] for name in touched}, findings.law)
    warnings = []
    for name, fit in refits.items():
        parameters = ", ".join(f"{symbol} = {estimate.show()}" for symbol, estimate in fit.parameters.items())
        warnings.append(f"{name}: without the outliers, {parameters}.")
    return warnings


def _about_variant(findings: Findings, variant: str, baseline: str) -> list[str]:
    """Returns sentences that are meant to follow the variant's name and a colon."""
    comparison = findings.comparisons[variant]
    runs = findings.selection.runs[findings.selection.runs.variant.isin([baseline, variant])]
    warnings = _about_comparison(comparison, baseline)
    if comparison.flops and findings.selection.convention != SIX_ND:
        warnings += _about_uncounted_flops(runs) + _about_flop_counts(runs)
    warnings += _about_ties(comparison, findings.alternatives.get(variant, []))
    if runs.run.nunique() == 2 and len(runs) > 2:
        warnings.append("the rows are checkpoints of one run per variant, so there is no interval and no verdict.")
    return warnings


def _about_uncounted_flops(runs: pd.DataFrame) -> list[str]:
    """The earliest runs do not say how their mixing was counted. Only a plugin's may not have been."""
    runs = runs.reindex(columns=["variant", "mixing_count", versions.CODE])
    uncounted = runs.variant[runs.mixing_count.isna() & runs[versions.CODE].map(versions.has_plugin)]
    if uncounted.empty:
        return []
    return [
        f"the stored FLOPs of {listing(uncounted.unique())} leave out its mixing, unless its plugin declared a figure. "
        "Sweep the study into its folder again, which counts them anew and keeps the finished runs."
    ]


def _about_flop_counts(runs: pd.DataFrame) -> list[str]:
    """Says so if some runs' residual scheme stated its FLOPs, and others' were counted from the traced program."""
    if "mixing_count" not in runs or "mixing_flops" not in runs:
        return []
    traced = runs[(runs.mixing_count == _TRACED) & (runs.mixing_flops > 0)]
    # A plain residual stream mixes nothing, so its zero is right by either count.
    others = runs[(runs.mixing_count != _TRACED) & ((runs.mixing_flops > 0) | runs.variant.isin(traced.variant))]
    if traced.empty or others.empty:
        return []
    share = 100 * (traced.mixing_flops / traced.flops).max()
    return [
        f"the residual scheme's FLOPs, up to {share:.2g}% of a run's, were counted in two ways: from the program in "
        f"runs of {listing(traced.variant.unique())}, and by the scheme's own formula in runs of "
        f"{listing(others.variant.unique())}. To leave them out of every run, give --convention 6nd."
    ]


def _about_comparison(comparison: Comparison, baseline: str) -> list[str]:
    warnings = []
    untuned = [difference for difference in comparison.differences if not difference.is_tuned]
    if untuned:
        warnings.append(f"it also differs from {baseline} in {listing(untuned, 20)}, which may explain the gap.")
    if comparison.lost_pairs:
        warnings.append(f"it lost {comparison.lost_pairs} pair(s) to runs without a usable loss.")
    if comparison.without_outliers:
        warnings.append(_with_and_without(comparison, comparison.without_outliers))
    if comparison.flops:
        warnings += _about_multiplier(comparison.flops, baseline)
    return warnings


def _about_outlier(outlier: Outlier) -> str:
    seed = f", seed {outlier.seed}" if outlier.seed else ""
    return (
        f"Outlier: {outlier.place} ({outlier.variant}, size {outlier.size}{seed}) has the loss {outlier.loss:.4f} "
        f"where about {outlier.expected:.4f} was expected. It is kept."
    )


def _about_effort(efforts: Mapping[str, Effort], baseline: str) -> list[str]:
    """Returns a sentence on the variants that had more or fewer trials than the baseline, if any did."""
    own = efforts[baseline].trials
    unequal = [f"{name} had {effort.trials}" for name, effort in efforts.items() if effort.trials != own]
    if not unequal:
        return []
    return [
        f"Tuning effort is unequal, which favours the variant with more: {baseline} had {own} trial(s), "
        f"but {listing(unequal, 20)}."
    ]


def _about_shortfall(shortfall: Shortfall) -> str:
    return (
        f"{shortfall.variant}: at {shortfall.size} the winning trial reached {shortfall.trial_loss:.4f}, but the "
        f"reported runs a median of {shortfall.median_loss:.4f}. Tuning chose badly there, so no verdict goes "
        "against this variant. Tune again with more `tuning.seeds`."
    )


def _about_ties(comparison: Comparison, alternatives: Sequence[Alternative]) -> list[str]:
    """Names the values that tied with the chosen ones at every size, and would have given another verdict."""
    decisive = [
        f"{one.verdict} if {one.arm} had {one.setting} {listing(one.values, 3)}"
        for one in alternatives
        if one.ties == one.sizes and one.verdict not in (None, verdict_of(comparison))
    ]
    if not decisive:
        return []
    return [f"the verdict hangs on a tie in tuning. It would be {'; '.join(decisive)}."]


def _about_lengths(lengths: Lengths) -> list[str]:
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
    if multiplier.method in (Pairing.SEEDS_DIFFER, Pairing.SIZES_DIFFER):
        return [f"the interval is unpaired, as its sizes or seeds do not match those of {baseline}."]
    return []


def _notes_on_multiplier(multiplier: Multiplier, baseline: str | None) -> list[str]:
    if math.isnan(multiplier.estimate.value):
        return []
    notes = []
    is_matched = multiplier.method != Pairing.SIZES_DIFFER
    if is_matched and multiplier.sizes >= LEAST_SIZES_TO_BEND and not multiplier.local_slope:
        notes.append(f"the bend of {baseline}'s curve is not identified, so all sizes are read at one slope.")
    if multiplier.trend_sign:
        smallest, largest = multiplier.ends
        direction = "rises" if multiplier.trend_sign > 0 else "falls"
        notes.append(
            f"the multiplier {direction} with size, from {smallest.show('.2f')} to {largest.show('.2f')} "
            "on its trend line. The pooled value is only its mean over these sizes."
        )
    if multiplier.shared_seed_effect:
        notes.append(
            "a seed that favours it at one size does so at the others too, which widens the interval. "
            "More seeds, or other seeds at each size, would help."
        )
    if multiplier.verdict == Verdict.INCONCLUSIVE and multiplier.evidence.pooled.sign and not any(multiplier.bias):
        notes.append(
            f"the 95% interval excludes 1, but one of {multiplier.comparisons} variants can do that by chance. "
            f"Corrected for their number, the multiplier is {multiplier.corrected.show('.3f')}."
        )
    return notes


def _about_sizes(comparison: Comparison, multiplier: Multiplier) -> list[str]:
    """The two have one interval, so only the costs can set a size's gap and its multiplier apart."""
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
        "because the two variants' FLOPs differ there and only the multiplier counts them."
    ]
