"""One analysis from end to end: read, select, fit, compare."""

import importlib.resources
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import pandas as pd

from analysis.compare import multiplier
from analysis.compare.findings import Comparison, Findings
from analysis.fits import FORMS
from analysis.fits.base import Fit, TooFewError
from analysis.fits.isoflop import name_budgets_like
from analysis.result import Analysis
from analysis.sources import names
from analysis.sources.published import read_published
from analysis.sources.runs import Runs
from analysis.sources.selection import MISMATCHES, Selection, select
from analysis.sources.study_folder import RESULTS, read_study
from analysis.sources.tables.columns import ColumnMap
from analysis.sources.tables.filters import Filter, parse_filters
from analysis.sources.tables.read import read_table
from attnres_jax.records import STUDY, UserError, locate

PAPER = "paper"
MAX_VARIANTS = 200
_PAPER_NOTE = (
    "The paper's own fits use a compute axis that it does not define, 1.2 to 1.4 times 6ND, "
    "so their prefactors differ from these."
)


def fit(
    source: str | Path,
    *,
    form: str | None = None,
    baseline: str | None = None,
    at: float | None = None,
    columns: ColumnMap | None = None,
    units: Mapping[str, str | float] | None = None,
    where: str | Sequence[str] = (),
    perplexity: bool = False,
    convention: str = "full",
    allow_mismatch: str | Collection[str] = (),
) -> Analysis:
    """Fits a scaling law per variant and compares each variant with the baseline.

    Args:
        source: A study's folder or a copy of its tables; any table; or `"paper"`.
        form: `power`, `floor`, `chinchilla` or `isoflop`. By default `power`, or a study's own form.
        baseline: By default `prenorm`, or a study's own baseline.
        at: The FLOPs at which to read the multiplier off the curves. By default the baseline's largest.
        columns: Role -> header. Several headers for `loss` make a wide table.
        units: Role -> a factor, or a name such as `M` or `GFLOPs`.
        where: Comparisons such as `"loss < 3.44"` that every row must pass.
        perplexity: The loss column holds perplexities.
        convention: `full` takes the source's FLOPs; `6nd` counts 6 x params x tokens.
        allow_mismatch: Fields in which the compared runs may differ.

    Raises:
        attnres_jax.UserError: With a message that names the cause.
    """
    allowed = {allow_mismatch} if isinstance(allow_mismatch, str) else set(allow_mismatch)
    _check_choice("form", [form or "power"], FORMS)
    _check_choice("convention", [convention.lower()], ("full", "6nd"))
    _check_choice("allow-mismatch", allowed, MISMATCHES)
    if at is not None and not 0 < at < math.inf:
        raise UserError(f"--at must be a positive number of FLOPs, got {at}.")
    filters = parse_filters([where] if isinstance(where, str) else where)
    runs, filters = _read(source, columns or {}, units or {}, filters, perplexity)
    selection = select(runs, filters, convention.lower(), allowed | set((runs.study or {}).get("allow_mismatch", [])))
    return Analysis(_findings(runs, selection, form, baseline, at))


def _check_choice(option: str, values: Collection[str], known: Collection[str]) -> None:
    for value in set(values) - set(known):
        raise UserError(f"--{option} cannot be '{value}'. Choose from: {', '.join(known)}.")


def _read(
    source: str | Path, columns: ColumnMap, units: Mapping[str, str | float], filters: list[Filter], perplexity: bool
) -> tuple[Runs, list[Filter]]:
    if source == PAPER:
        with importlib.resources.as_file(importlib.resources.files("analysis.sources") / "paper_table2.csv") as table:
            runs, filters = read_table(table, columns, units, filters, perplexity)
        provenance = {"source": 'Table 2 of Kimi Team, "Attention Residuals", arXiv 2603.15031'}
        return Runs(PAPER, runs.frame, [*runs.warnings, _PAPER_NOTE], provenance), filters
    path = locate(source)
    if not path.exists():
        raise UserError(f"{source} does not exist. Give a study's folder, a table, or `paper`.")
    if not path.is_dir():
        return read_table(path, columns, units, filters, perplexity)
    if columns or units or perplexity:
        raise UserError("--column, --unit and --perplexity are for tables, not for a study's folder.")
    if (path / RESULTS).exists() and not (path / STUDY).exists():
        return read_published(path, filters)
    return read_study(path), filters


def _findings(runs: Runs, selection: Selection, form: str | None, baseline: str | None, at: float | None) -> Findings:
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
