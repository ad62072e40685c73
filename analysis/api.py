"""One analysis from end to end: read, select, fit, compare."""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from analysis.compare.assemble import assemble_findings
from analysis.fits import FORMS
from analysis.result import Analysis
from analysis.sources.reading import read_source
from analysis.sources.selection import MISMATCHES, select
from analysis.sources.tables.columns import ColumnMap
from analysis.sources.tables.filters import parse_filters
from attnres_jax.records import UserError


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
    runs, filters = read_source(source, columns or {}, units or {}, filters, perplexity)
    selection = select(runs, filters, convention.lower(), allowed | set((runs.study or {}).get("allow_mismatch", [])))
    return Analysis(assemble_findings(runs, selection, form, baseline, at))


def _check_choice(option: str, values: Collection[str], known: Collection[str]) -> None:
    for value in set(values) - set(known):
        raise UserError(f"--{option} cannot be '{value}'. Choose from: {', '.join(known)}.")
