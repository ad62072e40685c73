"""The headline table as LaTeX, with booktabs' rules."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from analysis.compare.comparison import Comparison
from analysis.compare.findings import Findings
from analysis.compare.multiplier import Multiplier
from analysis.fits.estimates import Estimate
from analysis.report.labels import DisplayNames, escape_latex, printable
from analysis.report.views import estimates_in, on_instability, paired_gaps_of, ratio_format
from attnres_jax.base.errors import UserError

type _Row = list[str]
# The header and the other rows.
type _Table = tuple[_Row, list[_Row]]

# In inches. Less room than this counts as one column.
_NARROWEST_PAGE = 5
_MISSING = "--"
_EXPONENT = re.compile(r"e([-+]\d+)")


def has_table(findings: Findings) -> bool:
    """Tells whether anything was compared or fitted."""
    return bool(findings.fits or paired_gaps_of(findings))


def to_latex(findings: Findings, names: DisplayNames, width: float) -> str:
    """Returns a `tabular` of the multipliers; or else of the gaps in loss; or else of the fitted parameters.

    For a `width` of one column, in inches, what would stand side by side is stacked, in smaller type.
    """
    if not has_table(findings):
        raise UserError(f"{findings.source.source} gives no multiplier, gap or fit to put in a table.")
    is_narrow = width < _NARROWEST_PAGE
    if findings.multipliers:
        build = _stacked_multipliers if is_narrow else _multipliers
    elif paired_gaps_of(findings):
        build = _stacked_gaps if is_narrow else _gaps
    else:
        build = _stacked_fits if is_narrow else _fits
    header, rows = build(findings, names)
    alignment = "l" * len(header)
    if is_narrow:
        alignment = f"@{{}}{alignment}@{{}}"
    lines = [
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        _line(header),
        r"\midrule",
        *(_line(row) for row in rows),
        r"\bottomrule",
        *_notes(findings, names, len(header)),
        r"\end{tabular}",
    ]
    if is_narrow:
        lines = [r"{\footnotesize\setlength{\tabcolsep}{3pt}%", *lines[:-1], lines[-1] + "}"]
    return "\n".join([r"% Needs \usepackage{booktabs}.", *lines]) + "\n"


def _multipliers(findings: Findings, names: DisplayNames) -> _Table:
    header = ["Variant", r"Multiplier in FLOPs (95\%)", "Verdict"]
    if _is_timed(findings):
        header += [r"In wall-clock time (95\%)", "Verdict"]
    rows = []
    for label, comparison in _with_and_without_outliers(findings, names):
        row = [label, *_multiplier_cells(comparison.flops)]
        if _is_timed(findings):
            row += _multiplier_cells(comparison.seconds)
        rows.append(row)
    return header, rows


def _stacked_multipliers(findings: Findings, names: DisplayNames) -> _Table:
    compared = list(_with_and_without_outliers(findings, names))
    sections = {"In FLOPs": [[label, *_multiplier_cells(one.flops)] for label, one in compared]}
    if _is_timed(findings):
        sections["In wall-clock time"] = [[label, *_multiplier_cells(one.seconds)] for label, one in compared]
    return _stack(["Variant", r"Multiplier (95\%)", "Verdict"], sections)


def _is_timed(findings: Findings) -> bool:
    return any(comparison.seconds for comparison in findings.comparisons.values())


def _multiplier_cells(multiplier: Multiplier | None) -> list[str]:
    if multiplier is None:
        return [_MISSING, _MISSING]
    return [_estimate(multiplier.estimate, ratio_format(multiplier.estimate)), multiplier.verdict.replace("_", " ")]


def _gaps(findings: Findings, names: DisplayNames) -> _Table:
    baseline = escape_latex(names[findings.baseline])
    header = [
        "Variant",
        "Size",
        findings.source.measure.title(),
        rf"Minus {baseline}'s, in {findings.source.loss_unit} (95\%)",
        "Verdict",
    ]
    rows = []
    for label, comparison in _with_and_without_outliers(findings, names):
        for row, gap in zip(comparison.gaps.itertuples(), estimates_in(comparison.gaps), strict=True):
            verdict = _MISSING if math.isnan(gap.low) else str(row.verdict)
            size = escape_latex(printable(row.Index))
            rows.append([label, size, _number(row.loss, ".4f"), _estimate(gap, "+.4f"), verdict])
    return header, rows


def _stacked_gaps(findings: Findings, names: DisplayNames) -> _Table:
    _, rows = _gaps(findings, names)
    baseline = escape_latex(names[findings.baseline])
    sections: dict[str, list[_Row]] = {}
    for label, size, _loss, gap, verdict in rows:
        sections.setdefault(f"Against {baseline} at {size}", []).append([label, gap, verdict])
    return _stack(["Variant", rf"Gap in {findings.source.loss_unit} (95\%)", "Verdict"], sections)


def _fits(findings: Findings, names: DisplayNames) -> _Table:
    parameters = list(next(iter(findings.fits.values())).parameters)
    header = ["Variant", *(rf"{escape_latex(name)} (95\%)" for name in parameters)]
    rows = [
        [escape_latex(names[variant]), *(_estimate(fit.parameters[name], ".4g") for name in parameters)]
        for variant, fit in findings.fits.items()
    ]
    return header, rows


def _stacked_fits(findings: Findings, names: DisplayNames) -> _Table:
    sections: dict[str, list[_Row]] = {}
    for variant, fit in findings.fits.items():
        rows = [[escape_latex(name), _estimate(estimate, ".4g")] for name, estimate in fit.parameters.items()]
        sections.setdefault(escape_latex(names[variant]), []).extend(rows)
    return _stack(["Parameter", r"Estimate (95\%)"], sections)


def _stack(header: _Row, sections: Mapping[str, list[_Row]]) -> _Table:
    """Puts the sections one below the other, each under its title."""
    rows = []
    for title, rows_of_section in sections.items():
        rows.append([rf"\multicolumn{{{len(header)}}}{{@{{}}l}}{{\emph{{{title}}}}}"])
        rows += rows_of_section
    return header, rows


def _with_and_without_outliers(findings: Findings, names: DisplayNames) -> Iterator[tuple[str, Comparison]]:
    for variant, comparison in findings.comparisons.items():
        yield escape_latex(names[variant]), comparison
        if comparison.without_outliers:
            yield r"\quad without outliers", comparison.without_outliers


def _notes(findings: Findings, names: DisplayNames, columns: int) -> Iterator[str]:
    """A table travels without the report, so it says which variants are unstable, or differ in other settings."""
    for variant in findings.selection.unstable:
        yield _note(f"{names[variant]} is unstable: {on_instability(findings, variant)}. Those are left out.", columns)
    if findings.selection.horizon is not None and findings.comparisons:
        yield _note(f"At {findings.selection.horizon:g} tokens per parameter.", columns)
    for variant, comparison in findings.comparisons.items():
        settings = [printable(difference) for difference in comparison.differences if not difference.is_tuned]
        if settings:
            yield _note(f"{names[variant]} also differs in {', '.join(settings)}.", columns)


def _note(text: str, columns: int) -> str:
    return _line([rf"\multicolumn{{{columns}}}{{p{{0.75\linewidth}}}}{{\footnotesize {escape_latex(text)}}}"])


def _estimate(estimate: Estimate, spec: str) -> str:
    if math.isnan(estimate.value):
        return _MISSING
    if math.isnan(estimate.low):
        return _number(estimate.value, spec)
    return f"{_number(estimate.value, spec)} ({_number(estimate.low, spec)} to {_number(estimate.high, spec)})"


def _number(value: float, spec: str) -> str:
    text = f"{value:{spec}}".replace("inf", r"\infty")
    text = _EXPONENT.sub(lambda found: rf"\times 10^{{{int(found[1])}}}", text)
    return f"${text}$"


def _line(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"
