"""Fitting every variant and comparing each with the baseline, as far as the data allow."""

import dataclasses

import pandas as pd

from analysis.compare.alternatives import alternatives
from analysis.compare.comparison import Comparison, comparable_runs, multiplier_in, paired_gaps
from analysis.compare.depths import compare_depths
from analysis.compare.findings import Findings
from analysis.compare.horizons import Lengths
from analysis.compare.outliers import find_outliers
from analysis.compare.pairs import NO_SEED, Pairing, VariantRuns
from analysis.compare.record import Outlier
from analysis.compare.scores import compare_scores
from analysis.compare.trial_summary import summarise_trials
from analysis.compare.verdict import Bias
from analysis.compare.wall_clock import at_equal_load, why_untimed
from analysis.fits.base import Fit, TooFewError, last_checkpoints
from analysis.fits.forms import Form, Law
from analysis.fits.isoflop import name_budgets_like
from analysis.sources import names
from analysis.sources.rows.values import NOT_A_VARIANT
from analysis.sources.run_table import Runs
from analysis.sources.selection import BLOCKS, Selection
from attnres_jax.base.errors import UserError

_NO_COMPUTE = "the source gives neither FLOPs nor both parameters and tokens (--column ROLE=HEADER names them)"
_NOT_A_LADDER = "this study compares losses at given sizes, and is no ladder of sizes"
_NOT_A_LOSS = "only a loss follows a power law, and this is a score"


def own_form(source: Runs) -> Form:
    """Returns the form that fits a source when the user names none."""
    return Form.ISOFLOP if source.design and source.design.budgets else Form.POWER


def assemble_findings(
    source: Runs, selection: Selection, law: Law, *, insist: bool, baseline: str | None, at: float | None
) -> Findings:
    """Analyses the selected runs.

    Args:
        source: Everything that was read.
        selection: The runs to analyse.
        law: The law to fit to each variant.
        insist: Whether the user asked for this law. If not, runs that allow no law only have their losses compared.
        baseline: The variant to compare with, or None for the source's own.
        at: The FLOPs at which to read multipliers, or None for the baseline's largest.

    Raises:
        TooFewError: There is nothing to report, or the law that the user insists on fits no variant.
    """
    runs = selection.runs
    variants = _variants(source, selection)
    baseline = choose_baseline(source, variants, baseline)
    variants.sort(key=lambda name: name != baseline)
    if law.floor is not None and law.floor >= selection.all_runs.loss.min():
        raise UserError(f"--floor must lie below every loss, and the least is {selection.all_runs.loss.min():g}.")

    by_variant = _by_variant(runs, variants)
    wants_a_law = insist or source.design is None or source.design.report == "scaling"
    fits: dict[str, Fit] = {}
    if not wants_a_law:
        refusals = dict.fromkeys(variants, _NOT_A_LADDER)
    elif source.is_score:
        refusals = dict.fromkeys(variants, _NOT_A_LOSS)
    elif not selection.has_compute:
        refusals = dict.fromkeys(variants, _NO_COMPUTE)
    else:
        # Only L(N, D) has a place for every horizon.
        to_fit = _by_variant(selection.all_runs, variants) if law.form == Form.CHINCHILLA else by_variant
        fits, refusals = fit_each(to_fit, law)

    tuning = summarise_trials(source, selection, variants)
    mistuned = {shortfall.variant for shortfall in tuning.shortfalls} if tuning else set()
    outliers: list[Outlier] = []
    by_horizon: dict[float | None, dict[str, Comparison]] = {}
    for part in [selection.at_horizon(horizon) for horizon in selection.horizons] or [selection]:
        of_part = [] if source.is_score else find_outliers(source, _beside_no_collapse(part), baseline)
        outliers += of_part
        by_horizon[part.horizon] = {}
        if baseline is not None:
            comparer = _Comparer(part, law, baseline, variants, fits, refusals, mistuned, source.higher_is_better)
            by_horizon[part.horizon] = comparer.compare_each(of_part)
    comparisons = by_horizon[selection.horizon]

    has_gaps = any(len(comparison.gaps) for comparison in comparisons.values())
    if not fits and (insist or (source.design is None and not has_gaps)):
        raise TooFewError(_refusal(source, by_variant, refusals, baseline))

    if at is None:
        has_baseline_runs = baseline is not None and len(by_variant[baseline]) > 0
        at = float(runs.flops[runs.variant == baseline].max() if has_baseline_runs else runs.flops.max())
    findings = Findings(
        source, selection, law, variants, baseline, fits, comparisons, at, wants_a_law, refusals, outliers, tuning
    )
    if selection.horizons:
        for name in comparisons:
            findings.lengths[name] = Lengths({horizon: by_horizon[horizon][name] for horizon in selection.horizons})
        if wants_a_law and not source.is_score:
            _add_surfaces(findings)
    if selection.axis == BLOCKS and baseline is not None and not source.is_score:
        findings.depths = compare_depths(runs, baseline, comparisons)
    if source.validation_set is None and baseline is not None:
        _add_alternatives(findings, by_variant)  # The trials have only the main loss.
        findings.scores = compare_scores(source, runs, baseline, comparisons, has_law=law.form != Form.ISOFLOP)
    return findings


def _by_variant(runs: pd.DataFrame, variants: list[str]) -> dict[str, pd.DataFrame]:
    return {name: runs[runs.variant == name] for name in variants}


def _beside_no_collapse(selection: Selection) -> pd.DataFrame:
    """Returns the runs that can be outliers. Where their peers collapsed or diverged, no loss is the usual one."""
    runs = last_checkpoints(selection.runs)
    unstable = [(variant, size) for variant, found in selection.unstable.items() for size in found.sizes]
    return runs[~pd.MultiIndex.from_frame(runs[["variant", "cell"]]).isin(unstable)]


def _add_surfaces(findings: Findings) -> None:
    if findings.form == Form.CHINCHILLA:
        findings.surfaces = findings.fits
        return
    by_variant = _by_variant(findings.selection.branches, findings.variants)
    findings.surfaces, findings.surface_refusals = fit_each(by_variant, Law(Form.CHINCHILLA))


def _add_alternatives(findings: Findings, by_variant: dict[str, pd.DataFrame]) -> None:
    tuning = findings.tuning
    baseline = findings.baseline
    if tuning is None or not tuning.efforts or baseline is None:
        return
    of_baseline = tuning.neighbours(baseline)
    for name, comparison in findings.comparisons.items():
        axis = findings.selection.axis
        runs = (VariantRuns.of(by_variant[baseline], axis), VariantRuns.of(by_variant[name], axis))
        neighbours = {baseline: of_baseline, name: tuning.neighbours(name)}
        findings.alternatives[name] = alternatives(comparison, runs, neighbours, len(findings.comparisons))


def _variants(source: Runs, selection: Selection) -> list[str]:
    """Returns the variants in the order of their first rows, including those that lost all their runs."""
    if selection.runs.empty:
        causes = " ".join([*source.notices, *selection.warnings])
        raise TooFewError(f"{source.source} has no finished run to fit. {causes}".strip())
    rows = pd.concat([selection.all_runs, selection.lost]).sort_index()
    return [name for name in rows.variant.unique() if name]


def choose_baseline(source: Runs, variants: list[str], wanted: str | None) -> str | None:
    """Returns the variant that the user named, or else the source's own baseline if it has one."""
    if wanted is not None:
        found = names.find(wanted, variants)
        if found is None:
            known = names.listing(variants)
            raise UserError(f"--baseline: {source.source} has no variant '{wanted}'. It has: {known}.")
        return found
    candidates = [source.design.baseline] if source.design else list(names.BASELINES)
    return next((name for name in candidates if name in variants), None)


def fit_each(by_variant: dict[str, pd.DataFrame], law: Law) -> tuple[dict[str, Fit], dict[str, str]]:
    """Returns the fits, and for each variant that has none, the reason."""
    fits = {}
    refusals = {}
    for name, of_variant in by_variant.items():
        try:
            fits[name] = law.fit(of_variant)
        except TooFewError as error:
            refusals[name] = str(error)
    return fits, refusals


def _refusal(source: Runs, by_variant: dict[str, pd.DataFrame], refusals: dict[str, str], baseline: str | None) -> str:
    name, reason = next(iter(refusals.items()))
    message = f"{source.source}, variant {name}: {reason}."
    if len(by_variant) > 3 and all(len(of_variant) == 1 for of_variant in by_variant.values()):
        message += f" {NOT_A_VARIANT}"
    if baseline is None and len(by_variant) > 1:
        message += f" To compare the losses, name the baseline with --baseline, from {names.listing(by_variant)}."
    return message


@dataclasses.dataclass(frozen=True)
class _Comparer:
    """Compares variants with one baseline, at one horizon."""

    selection: Selection
    law: Law
    baseline: str
    variants: list[str]
    fits: dict[str, Fit]
    refusals: dict[str, str]
    mistuned: set[str]
    higher_is_better: bool

    @property
    def count(self) -> int:
        return len(self.variants) - 1

    def compare_each(self, outliers: list[Outlier]) -> dict[str, Comparison]:
        runs = _by_variant(self.selection.runs, self.variants)
        return {name: self._compare(runs[self.baseline], runs[name], name, outliers) for name in self.variants[1:]}

    def _compare(self, baseline: pd.DataFrame, variant: pd.DataFrame, name: str, outliers: list[Outlier]) -> Comparison:
        """Compares all runs of the variant `name`, and once more without the outliers if it has any."""
        baseline, variant = comparable_runs(baseline, variant)
        refusal = self.refusals.get(name) or self.refusals.get(self.baseline)
        comparison = self._compare_runs(baseline, variant, self.fits, name, refusal)
        comparison.lost_pairs = self._count_lost_pairs(baseline, variant, name, comparison)
        comparison.differences = self.selection.differences(self.baseline, name)

        comparison.outliers = [outlier for outlier in outliers if outlier.variant in (self.baseline, name)]
        if comparison.outliers:
            labels = [outlier.label for outlier in comparison.outliers]
            baseline = baseline.drop(index=labels, errors="ignore")
            variant = variant.drop(index=labels, errors="ignore")
            fits: dict[str, Fit] = {}
            if self.law.form == Form.ISOFLOP and not refusal:
                fits, refusals = fit_each({self.baseline: baseline, name: variant}, self.law)
                refusal = next(iter(refusals.values()), None)
            comparison.without_outliers = self._compare_runs(baseline, variant, fits, name, refusal)
        return comparison

    def _compare_runs(
        self, baseline: pd.DataFrame, variant: pd.DataFrame, fits: dict[str, Fit], name: str, refusal: str | None
    ) -> Comparison:
        unstable = self.selection.unstable
        bias = Bias(self.baseline in unstable, name in unstable, self.baseline in self.mistuned, name in self.mistuned)
        gaps = paired_gaps(baseline, variant, self.count, self.selection.axis, bias, self.higher_is_better)
        comparison = Comparison(gaps, untimed=why_untimed(baseline, variant), bias=bias, no_law=refusal)
        if refusal:
            return comparison
        if self.law.form == Form.ISOFLOP:
            # Each variant is free to choose its own best size for a budget, so the minima are what is compared.
            name_budgets_like(fits[name], fits[self.baseline])
            baseline = fits[self.baseline].ladder.reset_index().assign(seed=NO_SEED)
            variant = fits[name].ladder.reset_index().assign(seed=NO_SEED)
        comparison.flops = multiplier_in("flops", baseline, variant, self.count, bias)
        if comparison.flops is None:
            comparison.no_law = "a multiplier needs runs of three sizes in each variant"
        elif comparison.untimed is None and self.law.form != Form.ISOFLOP:  # No run was timed at a minimum.
            comparison.seconds = multiplier_in("seconds", *at_equal_load(baseline, variant), self.count, bias)
        return comparison

    def _count_lost_pairs(self, baseline: pd.DataFrame, variant: pd.DataFrame, name: str, found: Comparison) -> int:
        """Counts the pairs with a run that has no loss, and the runs whose partner is absent from matching variants."""
        lost_runs = self.selection.lost
        lost = _sizes_and_seeds(lost_runs[lost_runs.variant.isin([self.baseline, name])])
        of_baseline = _sizes_and_seeds(baseline)
        of_variant = _sizes_and_seeds(variant)
        sizes_differ = found.flops is not None and found.flops.method == Pairing.SIZES_DIFFER
        needs_no_partners = self.law.form == Form.ISOFLOP or sizes_differ
        if of_baseline & of_variant and not needs_no_partners:
            lost |= of_baseline ^ of_variant
        return len(lost)


def _sizes_and_seeds(runs: pd.DataFrame) -> set[tuple[str, str]]:
    return set(zip(runs.cell, runs.seed, strict=True))
