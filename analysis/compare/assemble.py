"""Fitting every variant and comparing each with the baseline."""

import math

import pandas as pd

from analysis.compare import multiplier
from analysis.compare.findings import Comparison, Findings
from analysis.fits import FORMS
from analysis.fits.base import Fit, TooFewError
from analysis.fits.isoflop import name_budgets_like
from analysis.sources import names
from analysis.sources.runs import Runs
from analysis.sources.selection import Selection
from attnres_jax.records import UserError

MAX_VARIANTS = 200


def assemble_findings(
    runs: Runs, selection: Selection, form: str | None, baseline: str | None, at: float | None
) -> Findings:
    warnings = [*runs.warnings, *selection.warnings]
    rows = pd.concat([selection.runs, selection.lost]).sort_index()
    variants = [name for name in rows.variant.unique() if name]
    if selection.runs.empty:
        raise TooFewError(f"{runs.source} has no finished run to fit. {' '.join(selection.warnings)}".strip())
    if len(variants) > MAX_VARIANTS:
        raise UserError(f"{runs.source} has {len(variants)} variants. A column of run names is not a variant.")
    baseline = _baseline(runs, variants, baseline, warnings)
    variants.sort(key=lambda name: name != baseline)
    arms = {name: selection.runs[selection.runs.variant == name] for name in variants}
    chosen = form or _own_form(runs)
    # A study at one size, or at one compute, has its losses compared and nothing fitted.
    fits = _fit_all(runs, arms, chosen or "power", bool(form) or runs.study is None, warnings) if chosen else {}
    comparisons = {}
    for name in (name for name in variants if baseline and name != baseline):
        assert baseline is not None
        comparisons[name] = _compare(selection, baseline, name, fits, chosen == "isoflop", warnings)
    largest = (arms[baseline] if baseline and len(arms[baseline]) else selection.runs).flops.max()
    return Findings(runs, selection, chosen or "power", variants, baseline, fits, comparisons, at or largest, warnings)


def _own_form(runs: Runs) -> str | None:
    if runs.study is None:
        return "power"
    if runs.study["report"] != "scaling":
        return None
    return "isoflop" if runs.study["budgets"] else "power"


def _baseline(runs: Runs, variants: list[str], wanted: str | None, warnings: list[str]) -> str | None:
    if wanted is not None:
        if found := names.find(wanted, variants):
            return found
        raise UserError(f"--baseline: {runs.source} has no variant '{wanted}'. It has: {names.listing(variants)}.")
    for name in [runs.study["baseline"]] if runs.study else names.BASELINES:
        if name in variants:
            return name
    if len(variants) > 1:
        warnings.append(f"No multipliers: name the baseline with --baseline, from {names.listing(variants)}.")
    return None


def _fit_all(runs: Runs, arms: dict[str, pd.DataFrame], form: str, must: bool, warnings: list[str]) -> dict[str, Fit]:
    fits, refusals = {}, {}
    for name, arm in arms.items():
        try:
            fits[name] = FORMS[form](arm)
            warnings += [f"{name}: {warning}." for warning in fits[name].warnings]
        except TooFewError as error:
            refusals[name] = str(error)
    if must and not fits:
        name, reason = next(iter(refusals.items()))
        hint = (
            " A column of run names is not a variant."
            if len(arms) > 3 and all(len(a) == 1 for a in arms.values())
            else ""
        )
        raise TooFewError(f"{runs.source}, variant {name}: {reason}.{hint}")
    for reason in dict.fromkeys(refusals.values()):
        warnings.append(
            f"Not fitted: {names.listing(name for name in refusals if refusals[name] == reason)}: {reason}."
        )
    return fits


def _compare(
    selection: Selection, baseline: str, name: str, fits: dict[str, Fit], use_minima: bool, warnings: list[str]
) -> Comparison:
    base, arm = (selection.runs[selection.runs.variant == one] for one in (baseline, name))
    comparison = Comparison(multiplier.paired_gaps(base, arm), lost_pairs=_lost_pairs(selection, baseline, name))
    if baseline not in fits or name not in fits:
        return comparison
    if use_minima:
        name_budgets_like(fits[name], fits[baseline])
        base, arm = (fits[one].ladder.reset_index().assign(seed="") for one in (baseline, name))
    comparison.flops = multiplier.compare(base, arm, "flops")
    comparison.seconds = multiplier.compare(base, arm, "seconds") if "seconds" in base else None
    if comparison.seconds and "device" in base and pd.concat([base.device, arm.device]).nunique() > 1:
        warnings.append(f"{name}: the runs used different devices, so the wall-clock multiplier compares those too.")
    if comparison.flops and "unpaired" in comparison.flops.method:
        warnings.append(f"{name}: the interval is unpaired, as its sizes or seeds do not match those of {baseline}.")
    if comparison.flops and math.isnan(comparison.flops.estimate.value):
        warnings.append(f"{name}: there is no multiplier, as the loss does not fall with compute.")
    if comparison.lost_pairs:
        warnings.append(
            f"{name}: the verdict lost {comparison.lost_pairs} pair(s) to diverged or missing runs, which can bias it."
        )
    return comparison


def _lost_pairs(selection: Selection, baseline: str, name: str) -> int:
    """Pairs with a run that has no loss, and runs whose partner is absent from arms that otherwise match."""

    def keys(frame: pd.DataFrame, variant: str) -> set[tuple[str, str]]:
        arm = frame[frame.variant == variant]
        return set(zip(arm.cell, arm.seed, strict=True))

    base, arm = keys(selection.runs, baseline), keys(selection.runs, name)
    lost = keys(selection.lost, baseline) | keys(selection.lost, name)
    return len(lost | (base ^ arm if base & arm else set()))
