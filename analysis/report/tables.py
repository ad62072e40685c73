"""Findings as tables: of text for the terminal, the page and notebooks; of numbers for CSV."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from analysis.compare.findings import Comparison, Findings
from analysis.compare.multiplier import Multiplier
from analysis.fits.base import cell_means
from analysis.fits.stats import Estimate
from analysis.sources.names import count_label

_MOST_SIZES_LISTED = 30


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def tables(findings: Findings) -> list[Table]:
    """The tables that have rows, the headline last, where a terminal leaves it in view."""
    every = [
        _losses(findings),
        _scores(findings),
        _growth(findings),
        _fits(findings),
        _allocation(findings),
        _per_size(findings),
        _multipliers(findings),
    ]
    return [table for table in every if table.rows]


def fits_frame(found: dict[str, Any]) -> pd.DataFrame:
    rows = {}
    for variant, fit in found["fits"].items():
        row: dict[str, Any] = {}
        for name, (low, high) in fit["intervals"].items():
            row |= {name: fit[name], f"{name}_low": low, f"{name}_high": high}
        rows[variant] = row | {"held_out_error": fit["held_out"] and fit["held_out"]["error"]}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("variant")


def multipliers_frame(found: dict[str, Any]) -> pd.DataFrame:
    headline = ("value", "low", "high", "verdict")
    rows = {
        variant: {key: one[key] for key in (*headline, "method", "seeds_needed", "lost_pairs")}
        | {f"at_{key}": one["at"][key] for key in ("flops", "value", "low", "high", "extrapolated")}
        | {f"wall_clock_{key}": one["wall_clock"][key] for key in headline if one["wall_clock"]}
        for variant, one in found["multipliers"].items()
    }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("variant")


def _losses(findings: Findings) -> Table:
    """Sizes down and variants across; with a single size, an ablation table."""
    runs = findings.selection.runs
    cells = {variant: cell_means(arm) for variant, arm in runs.groupby("variant")}
    variants, sizes = [name for name in findings.variants if name in cells], list(runs.cell.unique())
    if len(sizes) == 1:
        rows = [
            [name, f"{cells[name].loss.iloc[0]:.4f}", _gap(findings, name), *_cost(cells[name])] for name in variants
        ]
        header = ["variant", "loss", f"minus {findings.baseline} (95% over seeds)", "seeds", "params", "FLOPs"]
        return Table(f"Validation loss at size {sizes[0]}", header, rows)
    rows = [
        [size, *(f"{cells[name].loss[size]:.4f}" if size in cells[name].index else "-" for name in variants)]
        for size in (sizes if len(sizes) <= _MOST_SIZES_LISTED else [])
    ]
    return Table("Validation loss, averaged over seeds", ["size", *variants], rows)


def _scores(findings: Findings) -> Table:
    scores, title = findings.source.scores, "Downstream scores, averaged over the seeds that were evaluated"
    if scores.empty:
        return Table(title, [], [])
    table = scores.pivot_table("value", ["size", "score"], "variant", sort=False)
    rows = [[*place, *(Estimate(value).show(".4f") for value in values)] for place, values in table.iterrows()]
    return Table(title, ["size", "score", *table], rows)


def _growth(findings: Findings) -> Table:
    """The paper's claims on dynamics, as numbers: PreNorm's states grow with depth, and its gradients fall."""
    lines, keys = (
        findings.dynamics,
        {"hidden state": "hidden_rms", "outputs": "output_rms", "gradients": "sublayer_grad_norm"},
    )
    if lines.empty or lines.sublayer.max() < 4:
        return Table("", [], [])

    def growth(arm: pd.DataFrame, key: str) -> str:
        if key not in arm:
            return "-"
        ends = arm.sublayer > arm.sublayer.max() - 2, arm.sublayer <= 2
        last, first = (arm[end].groupby("seed")[key].mean() for end in ends)
        logs = np.log((last / first).where((last > 0) & (first > 0)))
        return Estimate.student(logs.mean(), logs.sem(), logs.count() - 1).exp().show(".2f")

    rows = [[name, *(growth(arm, key) for key in keys.values())] for name, arm in lines.groupby("variant", sort=False)]
    title = f"Last transformer block over the first, at size {lines['size'].iloc[0]} (95% over seeds)"
    return Table(title, ["variant", *keys], rows)


def _gap(findings: Findings, variant: str) -> str:
    gaps = findings.comparisons[variant].gaps if variant in findings.comparisons else pd.DataFrame()
    return Estimate(*gaps.iloc[0][list(Estimate._fields)]).show("+.4f") if len(gaps) else "-"


def _cost(cells: pd.DataFrame) -> list[str]:
    cell = cells.iloc[0]
    return [str(cell.seeds), count_label(cell.params) if "params" in cell else "-", f"{cell.flops:.3g}"]


def _fits(findings: Findings) -> Table:
    rows, parameters = [], list(next(iter(findings.fits.values())).parameters) if findings.fits else []
    for variant, fit in findings.fits.items():
        held_out = f"{fit.held_out.predicted - fit.held_out.measured:+.4f}" if fit.held_out else "-"
        rows.append(
            [variant, *(fit.parameters[name].show("#.5g" if name == "A" else "#.4g") for name in parameters), held_out]
        )
    title = f"{findings.formula} (FLOPs: {findings.selection.convention}; 95% intervals)"
    return Table(title, ["variant", *parameters, "held-out error"], rows)


def _allocation(findings: Findings) -> Table:
    rows = [
        [variant, *map(count_label, fit.allocation.at(findings.at).values())]
        for variant, fit in findings.fits.items()
        if fit.allocation
    ]
    return Table(f"Compute-optimal allocation at {findings.at:.3g} FLOPs", ["variant", "params", "tokens"], rows)


def _per_size(findings: Findings) -> Table:
    columns = {name: one.per_size for name, one in findings.multipliers.items() if one.per_size}
    sizes = list(dict.fromkeys(size for column in columns.values() for size in column))
    rows = [
        [size, *(column[size].show(".3f") if size in column else "-" for column in columns.values())]
        for size in (sizes if len(sizes) <= _MOST_SIZES_LISTED else [])
    ]
    return Table("Compute multiplier by size", ["size", *columns], rows)


def _multipliers(findings: Findings) -> Table:
    timed = any(comparison.seconds for comparison in findings.comparisons.values())
    rows = []
    for variant, multiplier in findings.multipliers.items():
        comparison, at = findings.comparisons[variant], findings.along_compute(variant, findings.at).iloc[0]
        at_text = Estimate(at.value).show(".3f") + (" (extrapolated)" if at.extrapolated else "")
        seconds = comparison.seconds
        clock = [f"{seconds.estimate.show('.3f')} {seconds.verdict}" if seconds else "-"] if timed else []
        pooled = [multiplier.estimate.show(".3f"), multiplier.verdict]
        rows.append([variant, *pooled, at_text, *clock, _remarks(multiplier, comparison)])
    header = ["variant", "pooled, FLOPs", "verdict", f"at {findings.at:.3g} FLOPs", *["wall-clock"] * timed, "notes"]
    return Table(f"Effective compute multiplier over {findings.baseline} (95% intervals)", header, rows)


def _remarks(multiplier: Multiplier, comparison: Comparison) -> str:
    remarks = [multiplier.method]
    if comparison.lost_pairs:
        remarks.append(f"lost {comparison.lost_pairs} pair(s)")
    if multiplier.seeds_needed:
        remarks.append(f"about {multiplier.seeds_needed} seeds per size would settle it")
    elif multiplier.verdict == "inconclusive":
        remarks.append("more seeds alone would not settle it")
    return "; ".join(remarks)
