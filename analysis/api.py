"""One analysis from end to end: read, select, fit, compare."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import pandas as pd

from analysis.compare.assemble import assemble_findings, own_form
from analysis.compare.findings import Findings
from analysis.fits.forms import Form, Law
from analysis.result import Analysis
from analysis.sources.reading import read_source
from analysis.sources.selection import select
from analysis.sources.study_folder import read_study
from analysis.sources.tables.header import find_table
from analysis.sources.tables.layouts import as_data_frame
from analysis.sources.tables.table_options import ColumnMap, parse_filters
from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import locate
from attnres_jax.records.outputs import Files
from attnres_jax.records.study import MISMATCHES, StudyManifest

_CONVENTIONS = ("full", "6nd")


def fit(
    source: str | Path | pd.DataFrame | Sequence[str | Path | pd.DataFrame],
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
    floor: float | None = None,
    tie_exponents: bool = False,
    higher_is_better: bool = False,
) -> Analysis:
    """Fits a scaling law to each variant, and compares each variant with the baseline.

    Runs with fewer than three sizes, or without a count of their compute, allow no law. Their gaps in loss are given
    all the same, unless `form` asks for one.

    Args:
        source: A study's folder or a copy of its tables, any table as a file or a `DataFrame`, or the published
            losses `"paper"` or `"depthbench"`. Several sources are merged.
        form: `power`, `floor`, `chinchilla` or `isoflop`. By default it is `power`, or a study's own form.
        baseline: The variant to compare with. By default it is `prenorm`, or a study's own baseline.
        at: The FLOPs at which to read the multiplier off its trend. By default they are the baseline's largest.
        columns: The header of each role that is not recognised. Several headers for `loss` make a wide table.
            For a study, `{"loss": "eval.NAME.bpb"}` takes one of its further scores in place of the loss.
        units: For each role that needs one, a factor or a name such as `M` or `GFLOPs`.
            `{"loss": "nats"}` vouches for a column that looks like a score or a perplexity.
        where: Comparisons such as `"loss < 3.44"` that every row must pass.
        perplexity: Whether the loss column holds perplexities.
        convention: `full` takes the source's FLOPs, and `6nd` counts 6 x params x tokens.
        allow_mismatch: The fields in which compared runs may differ.
        floor: The value at which to pin E, under the form `floor` or `chinchilla`. By itself it implies `floor`.
        tie_exponents: Whether to hold beta equal to alpha. By itself it implies `chinchilla`.
        higher_is_better: Whether the loss column holds a score such as an accuracy. It gets gaps, and no law.

    Returns:
        The laws, multipliers, gaps and warnings, from which figures and a report can be made.

    Raises:
        attnres_jax.UserError: The source cannot be read or compared. The message names the cause.

    Examples:
        >>> import analysis
        >>> result = analysis.fit("paper")
        >>> result.multipliers.loc["block", "verdict"]
        'better'
        >>> analysis.fit("paper", baseline="full", where="variant != mhc_lite").multipliers.index.tolist()
        ['prenorm', 'block']
    """
    allowed = {allow_mismatch} if isinstance(allow_mismatch, str) else set(allow_mismatch)
    for field in sorted(allowed):
        _check_choice("--allow-mismatch", field, MISMATCHES)
    _check_choice("--convention", convention.lower(), _CONVENTIONS)
    if at is not None and not 0 < at < math.inf:
        raise UserError(f"--at must be a positive number of FLOPs, got {at}.")
    wanted_law = _wanted_law(form, floor, tie_exponents)

    filters = parse_filters([where] if isinstance(where, str) else where)
    runs, filters = read_source(source, columns or {}, units or {}, filters, perplexity, higher_is_better)
    selection = select(runs, filters, convention.lower(), allowed)
    law = wanted_law or Law(own_form(runs))
    return Analysis(assemble_findings(runs, selection, law, insist=wanted_law is not None, baseline=baseline, at=at))


def read_table(path: str | Path) -> pd.DataFrame:
    r"""Returns a table as `fit` finds it in a file of any format, under its own headers, to reshape it with pandas.

    Titles, notes and totals are left out. A column of plain numbers holds floats, and any other holds text.

    Raises:
        attnres_jax.UserError: The file holds no table. The message names the cause.

    Examples:
        >>> import analysis, pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "runs.csv")
        ...     _ = path.write_text("Our runs\nflops;loss\n1e18;3.5\n1e19;3.1\n")
        ...     analysis.read_table(path).loss.tolist()
        [3.5, 3.1]
    """
    if not locate(path).is_file():
        raise UserError(f"{path} is not a file.")
    return as_data_frame(find_table(locate(path)))


def fit_study(folder: Path) -> Analysis:
    """Fits a study from the records of its runs, and never from its tables. A sweep ends with this."""
    return Analysis(_findings_of_study(folder))


def publish_study(
    study: Path,
    folder: Path,
    *,
    figures: Collection[str],
    width: float,
    names: Mapping[str, str],
    colours: Mapping[str, str],
    study_files: Callable[[], Files],
) -> list[str]:
    """Writes a finished study's tables, figures and `study_files` into `folder`. Returns the figures' names."""
    # Matplotlib is slow to import, and a fit needs none of it.
    from analysis.report.figures.style import Look
    from analysis.report.publishing import publish

    if not (study / StudyManifest.FILE).exists():
        raise UserError(f"{study} has no {StudyManifest.FILE}. Name the folder that `attnres sweep` wrote.")
    findings = _findings_of_study(study)
    return publish(findings, folder, Look(findings.variants, width, names, colours), figures, study_files)


def _findings_of_study(folder: Path) -> Findings:
    runs = read_study(folder)
    selection = select(runs, [], "full", ())
    return assemble_findings(runs, selection, Law(own_form(runs)), insist=False, baseline=None, at=None)


def _wanted_law(form: str | None, floor: float | None, tie_exponents: bool) -> Law | None:
    """Returns the law that these options ask for, or None if they leave it to the source."""
    if floor is not None and not 0 <= floor < math.inf:
        raise UserError(f"--floor must be a loss of 0 or more, got {floor}.")
    if form:
        _check_choice("--form", form, list(Form))
        return Law(Form(form), floor, tie_exponents)
    if tie_exponents:
        return Law(Form.CHINCHILLA, floor, tie_exponents)
    return None if floor is None else Law(Form.FLOOR, floor)


def _check_choice(option: str, value: str, known: Collection[str]) -> None:
    if value not in known:
        raise UserError(f"{option} cannot be '{value}'. Choose from: {', '.join(known)}.")
