"""The answer in plain sentences: what each variant gains, how sure that is, and what it rests on.

Nothing is decided here. Every number and verdict comes from the findings.
"""

import itertools
import math
from typing import NamedTuple

import pandas as pd

from analysis.compare.alternatives import verdict_of
from analysis.compare.comparison import Comparison
from analysis.compare.findings import Findings
from analysis.compare.horizons import Lengths
from analysis.compare.multiplier import Multiplier
from analysis.compare.record import Depths
from analysis.compare.verdict import Verdict
from analysis.fits.estimates import Estimate
from analysis.report.labels import DisplayNames, printable
from analysis.report.views import (
    counted,
    estimates_in,
    in_words,
    on_instability,
    on_missing_times,
    ratio_format,
    setting_in_words,
    show_ratio,
)
from analysis.report.warnings import on_missing_law
from analysis.sources.names import listing
from analysis.sources.rows.cells import at_cell
from analysis.sources.run_table import LossUnit, Runs

_MOST_SIZES_NAMED = 4
_MOST_PARAGRAPHS = 4
_MOST_SCORES_NAMED = 6
_MULTIPLIER_HEADLINES = {
    Verdict.BETTER: "{variant} is better than {baseline}",
    Verdict.WORSE: "{variant} is worse than {baseline}",
    Verdict.CURVES_CROSS: "The curves of {variant} and {baseline} cross",
    Verdict.INCONCLUSIVE: "{variant} against {baseline} is inconclusive",
    Verdict.UNSTABLE: "{variant} is unstable",
}
_GAP_HEADLINES = {
    Verdict.BETTER: "{variant} {better} than {baseline}",
    Verdict.WORSE: "{variant} {worse} than {baseline}",
    Verdict.INCONCLUSIVE: "{variant} against {baseline} is inconclusive",
    Verdict.UNSTABLE: "{variant} is unstable",
}


class Paragraph(NamedTuple):
    """What is said of one variant. The page sets its opening words in bold."""

    opening: str
    rest: str

    def __str__(self) -> str:
        return self.opening + self.rest


def answer(findings: Findings, names: DisplayNames, brief: bool = False) -> list[Paragraph]:
    """Returns a paragraph for each variant, and those on the study as a whole.

    If it is to be `brief`, many variants get a line for each verdict instead.
    """
    if brief and len(findings.comparisons) > _MOST_PARAGRAPHS:
        paragraphs = _by_verdict(findings, names)
    elif findings.comparisons:
        paragraphs = [_against_baseline(findings, variant, names) for variant in findings.comparisons]
    else:
        paragraphs = [_on_its_own(findings, variant, names) for variant in findings.variants]
    # A variant that is compared with the baseline has this in its own paragraph.
    unstable = [variant for variant in findings.selection.unstable if variant not in findings.comparisons]
    paragraphs = [*(_unstable(findings, variant, names) for variant in unstable), *paragraphs]
    paragraphs += on_scores(findings, names)
    if on_tuning := _on_tuning(findings, names):
        paragraphs.append(Paragraph("", " ".join(on_tuning)))
    if no_law := on_missing_law(findings):
        paragraphs.append(Paragraph("", no_law))
    paragraphs += [Paragraph("", sentence) for sentence in on_missing_times(findings, names)]
    source = findings.source
    if source.validation_set and source.is_score:
        paragraphs.append(Paragraph("", f"The scores are those in the column {source.provenance['loss']}."))
    elif source.validation_set:
        on_losses = f"The losses are those on {source.validation_set}, in {source.loss_unit}."
        paragraphs.append(Paragraph("", on_losses))
    if source.is_earlier:
        paragraphs.insert(0, Paragraph("These are earlier results", ", from before the study changed."))
    return paragraphs


def on_scores(findings: Findings, names: DisplayNames) -> list[Paragraph]:
    """Returns a paragraph on the further scores, if any are compared."""
    found = findings.scores.comparisons
    if not found:
        return []
    sentences = []
    for variant, verdict in itertools.product(findings.comparisons, (Verdict.BETTER, Verdict.WORSE)):
        labels = [printable(one.label) for one in found if (one.variant, one.verdict) == (variant, verdict)]
        if labels:
            sentences.append(f"{names[variant]} is {verdict} on {listing(labels, _MOST_SCORES_NAMED)}.")
    sentences = sentences or ["No variant is shown to be better or worse on any."]
    at_chance = dict.fromkeys(printable(one.label) for one in found if one.at_chance)
    if at_chance:
        sentences.append(f"At chance: {listing(at_chance, _MOST_SCORES_NAMED)}.")
    scores = counted(len({one.score for one in found}), "further score")
    return [Paragraph(f"On {scores}", f", with verdicts corrected for their number: {' '.join(sentences)}")]


def _by_verdict(findings: Findings, names: DisplayNames) -> list[Paragraph]:
    variants: dict[Verdict | None, list[str]] = {verdict: [] for verdict in (*Verdict, None)}
    for variant, comparison in findings.comparisons.items():
        variants[verdict_of(comparison)].append(names[variant])
    baseline = names[findings.baseline]
    return [
        Paragraph(f"Against {baseline}, {(verdict or 'no one verdict').replace('_', ' ')}", f": {in_words(those)}.")
        for verdict, those in variants.items()
        if those
    ]


def _unstable(findings: Findings, variant: str, names: DisplayNames) -> Paragraph:
    subject = names[variant] if len(findings.variants) > 1 else "Training"
    rest = f": {on_instability(findings, variant)}. Those runs give no fit, gap or multiplier."
    if variant == findings.baseline and findings.comparisons:
        rest += " The others flatter it, so no variant is called worse."
    return Paragraph(f"{subject} is unstable", rest)


def _against_baseline(findings: Findings, variant: str, names: DisplayNames) -> Paragraph:
    comparison = findings.comparisons[variant]
    baseline = names[findings.baseline]
    multiplier = comparison.flops
    if multiplier and not math.isnan(multiplier.estimate.value):
        headline = _MULTIPLIER_HEADLINES[multiplier.verdict]
        sentences = _on_multiplier(multiplier, baseline)
        if multiplier.verdict == Verdict.INCONCLUSIVE and not any(comparison.bias):
            sentences += _on_open_case(multiplier, comparison)
    else:
        headline = _gap_headline(comparison.gaps)
        sentences = _on_gaps(comparison.gaps, findings.source, is_stable=not any(comparison.bias))
        if multiplier:
            sentences.append("There is no multiplier, as the loss does not fall with compute.")
        elif comparison.no_law and findings.fits:
            sentences.append(f"There is no multiplier: {comparison.no_law}.")
    if findings.depths and comparison.gaps.low.notna().any():
        sentences += _on_depths(findings.depths, variant, baseline)
    if findings.selection.has_checkpoints:
        sentences.append("The checkpoints of one run count as one run.")
    if variant in findings.lengths:
        sentences.append(f"That is at {findings.selection.horizon:g} tokens per parameter.")
        sentences += _on_lengths(findings.lengths[variant])
    sentences += _caveats(comparison, findings.source.loss_unit)
    sentences += _on_effort(findings, variant)
    if comparison.bias.unstable_variant:
        lead = "Judged only by the runs that are left, which flatters it, " if len(comparison.gaps) else "As a result, "
        opening = f"{names[variant]} is unstable"
        return Paragraph(opening, f": {on_instability(findings, variant)}. {lead}{' '.join(sentences)}")
    return Paragraph(
        headline.format(variant=names[variant], baseline=baseline, **_directions(findings.source)),
        ": " + " ".join(sentences),
    )


def _on_multiplier(multiplier: Multiplier, baseline: str) -> list[str]:
    estimate = multiplier.estimate
    first = f"its compute multiplier is {_with_interval(estimate, ratio_format(estimate))}"
    if multiplier.verdict == Verdict.BETTER and estimate.value > 1:
        first += f", so {baseline} needs {estimate.value - 1:.0%} more FLOPs to reach the same loss"
    if multiplier.verdict == Verdict.WORSE and estimate.value < 1:
        first += f", so {baseline} reaches the same loss with {1 - estimate.value:.0%} fewer FLOPs"
    if multiplier.verdict == Verdict.CURVES_CROSS:
        first += " on average"
    seeds = counted(round(multiplier.seeds, 1), "seed")
    sentences = [f"{first}.", f"This rests on {multiplier.sizes} sizes with {seeds} each ({multiplier.method})."]
    if multiplier.at_every_size:
        sentences.append("It holds at every size by itself.")
    if multiplier.trend_sign or multiplier.verdict == Verdict.CURVES_CROSS:
        sentences.append(_on_trend(multiplier))
    return sentences


def _on_trend(multiplier: Multiplier) -> str:
    smallest, largest = multiplier.ends
    direction = "rises" if largest.value > smallest.value else "falls"
    return (
        f"There is a trend: the fitted multiplier {direction} with size, from {smallest.show('.2f')} at the smallest "
        f"to {largest.show('.2f')} at the largest."
    )


def _on_lengths(lengths: Lengths) -> list[str]:
    trend = lengths.trend
    if math.isnan(trend.per_doubling.value):
        return []
    factor = _with_interval(trend.per_doubling, ratio_format(trend.per_doubling))
    direction = {1: "rises", -1: "falls", 0: "shows no clear change"}[trend.sign]
    return [f"The multiplier {direction} with the length of training: twice the tokens multiply it by {factor}."]


def _on_depths(depths: Depths, variant: str, baseline: str) -> list[str]:
    shallowest = depths.helps_from[variant]
    if shallowest is None:
        on_depth = "No depth was found from which on it helps."
    else:
        on_depth = f"It helps at every depth from {counted(depths.blocks[shallowest], 'block')} on."
    shapes_by_verdict: dict[Verdict, list[str]] = {}
    for found in depths.against_best[variant]:
        shapes_by_verdict.setdefault(found.verdict, []).append(printable(found.size))
    clauses = [f"{verdict} at {in_words(shapes)}" for verdict, shapes in shapes_by_verdict.items()]
    return [on_depth, f"Against {baseline}'s best shape, {printable(depths.best_shape)}, it is {'; '.join(clauses)}."]


def _on_tuning(findings: Findings, names: DisplayNames) -> list[str]:
    """Names the places where the reported values are not those that won their trials."""
    sentences = []
    runs = findings.selection.runs.reindex(columns=["size", "lr_basis"])
    untuned = [printable(size) for size in runs["size"][runs.lr_basis.isin(["fitted"])].unique()]
    if untuned:
        sentences.append(
            f"No trial was trained at {in_words(untuned)}: the values there were carried from the tuned sizes."
        )
    retreats = findings.tuning.retreats if findings.tuning else {}
    for (variant, size), count in retreats.items():
        sentences.append(
            f"At {printable(size)}, {counted(count, 'run')} of {names[variant]} collapsed or diverged, so all its "
            "seeds there were trained again at a lower rate."
        )
    return sentences


def _on_effort(findings: Findings, variant: str) -> list[str]:
    if findings.tuning is None or not findings.tuning.efforts or findings.baseline is None:
        return []
    own = findings.tuning.efforts[variant].trials
    of_baseline = findings.tuning.efforts[findings.baseline].trials
    if own == of_baseline:
        return []
    return [f"It had {counted(own, 'tuning trial')}, and the baseline {of_baseline}."]


def _on_open_case(multiplier: Multiplier, comparison: Comparison) -> list[str]:
    sentences = []
    if multiplier.estimate.low > 1 or multiplier.estimate.high < 1:
        corrected = multiplier.corrected
        sentences.append(
            f"Allowing for {multiplier.comparisons} variants widens the interval to "
            f"{corrected.low:.3f} to {corrected.high:.3f}, which includes 1."
        )
    if comparison.outliers:
        sentences.append("Look into its outliers before you add any runs.")
    elif multiplier.trend_sign:
        sentences.append("One multiplier cannot describe that: read it at the compute that you care about, with --at.")
    elif multiplier.seeds_needed:
        sentences.append(
            f"About {multiplier.seeds_needed} seeds per size would settle it, if the effect is as measured."
        )
    else:
        sentences.append("More seeds alone would not settle it: add sizes.")
    return sentences


def _directions(source: Runs) -> dict[str, str]:
    if source.is_score:
        return {"better": "is better", "worse": "is worse"}
    return {"better": "has a lower loss", "worse": "has a higher loss"}


def _gap_headline(gaps: pd.DataFrame) -> str:
    if gaps.empty:
        return "{variant} cannot be compared with {baseline}"
    if gaps.low.isna().all():
        return "{variant} against {baseline} has no verdict"
    if gaps.verdict.nunique() == 1:
        return _GAP_HEADLINES[gaps.verdict.iloc[0]]
    return "{variant} against {baseline} has no one verdict"


def _on_gaps(gaps: pd.DataFrame, source: Runs, is_stable: bool) -> list[str]:
    if gaps.empty:
        return ["they have no finished runs of the same size."]
    sentences = [f"its {source.measure} minus the baseline's is {_gaps_in_words(gaps, source.loss_unit)}."]
    if gaps.verdict.nunique() > 1:
        counts = gaps.verdict.value_counts()
        by_verdict = [f"{verdict} at {counted(count, 'size')}" for verdict, count in counts.items()]
        sentences.append(f"It is {in_words(by_verdict)}.")
    if gaps.low.isna().all():
        sentences.append("One pair of runs per size gives no interval: repeat them with other seeds.")
        return sentences
    least = gaps.pairs.min()
    most = gaps.pairs.max()
    seeds = counted(most, "seed") if least == most else f"{least} to {most} seeds"
    sentences.append(f"This rests on {seeds} per variant, and does not charge a variant for its extra FLOPs.")
    is_open = (gaps.verdict == Verdict.INCONCLUSIVE) & is_stable
    if (is_open & ((gaps.low > 0) | (gaps.high < 0))).any():
        sentences.append("An interval that excludes 0 no longer does once it allows for the number of variants.")
    if is_open.any():
        sentences.append("More seeds would narrow it.")
    return sentences


def _gaps_in_words(gaps: pd.DataFrame, unit: str) -> str:
    unit = "" if unit == LossUnit.SCORE else f" {unit}"
    if len(gaps) > _MOST_SIZES_NAMED:
        return f"between {gaps.value.min():+.4f} and {gaps.value.max():+.4f}{unit} over {len(gaps)} sizes"
    estimates = estimates_in(gaps)
    by_size = [
        f"{_with_interval(gap, '+.4f', unit)}{at_cell(printable(size))}"
        for size, gap in zip(gaps.index, estimates, strict=True)
    ]
    return in_words(by_size)


def _caveats(comparison: Comparison, unit: str) -> list[str]:
    sentences = []
    fixed = [str(difference) for difference in comparison.differences if not difference.is_tuned]
    tuned = [setting_in_words(difference.setting) for difference in comparison.differences if difference.is_tuned]
    if fixed:
        sentences.append(f"The two also differ in {in_words(fixed)}, which may be the cause of any gap.")
    if tuned:
        sentences.append(f"Each has its own tuned {in_words(tuned)}.")
    if comparison.bias.mistuned_variant:
        sentences.append("Its runs fell far short of its winning trial, so it is not called worse.")
    if comparison.bias.mistuned_baseline:
        sentences.append("The baseline's runs fell far short of its winning trial, so this one is not called better.")
    if comparison.lost_pairs:
        sentences.append(f"It lost {counted(comparison.lost_pairs, 'pair')} to runs without a usable loss.")
    if comparison.outliers and comparison.without_outliers:
        places = listing((outlier.place for outlier in comparison.outliers), 3)
        sentences.append(
            f"This includes {counted(len(comparison.outliers), 'outlier')} ({places}), "
            f"without which {_in_brief(comparison.without_outliers, unit)}."
        )
    return sentences


def _in_brief(comparison: Comparison, unit: str) -> str:
    multiplier = comparison.flops
    if multiplier and not math.isnan(multiplier.estimate.value):
        return f"the multiplier is {show_ratio(multiplier.estimate)} and the verdict is {multiplier.verdict}"
    if len(comparison.gaps):
        return f"the gap is {_gaps_in_words(comparison.gaps, unit)}"
    return "nothing is left to compare"


def _on_its_own(findings: Findings, variant: str, names: DisplayNames) -> Paragraph:
    """Says what can be said of a variant that has no baseline to be compared with."""
    subject = names[variant] if len(findings.variants) > 1 else "The loss"
    if variant not in findings.fits:
        runs = counted((findings.selection.runs.variant == variant).sum(), "finished run")
        return Paragraph(f"{subject} has no fitted law", f": it rests on {runs}.")
    fit = findings.fits[variant]
    exponents = [
        f"{name} is {_with_interval(fit.parameters[name], '#.4g')}"
        for name in ("alpha", "beta")
        if name in fit.parameters
    ]
    rest = f": {in_words(exponents)}, from {counted(len(fit.cells), 'point')}."
    return Paragraph(f"{subject} is fitted by the form {findings.form}", rest)


def _with_interval(estimate: Estimate, spec: str, unit: str = "") -> str:
    if math.isnan(estimate.low):
        return f"{estimate.value:{spec}}{unit}"
    return f"{estimate.value:{spec}}{unit} (95% interval {estimate.low:{spec}} to {estimate.high:{spec}})"
