"""Reading the runs from whatever the user named: folders of a study, tables, or `paper`."""

import dataclasses
import importlib.resources
from collections.abc import Mapping, Sequence
from pathlib import Path

from analysis.sources.merging import merge
from analysis.sources.run_table import Runs
from analysis.sources.scores import scores_among, with_loss
from analysis.sources.study_folder import is_study_folder, read_file, read_folder
from analysis.sources.tables.raw_table import find_header
from analysis.sources.tables.table_options import ColumnMap, Filter, TableOptions
from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import locate

PAPER = "paper"
_PAPER_CITATION = 'Table 2 of Kimi Team, "Attention Residuals", arXiv 2603.15031'
_PAPER_NOTE = (
    "The paper's own fits use a compute axis that it does not define, 1.2 to 1.4 times 6ND, "
    "so their prefactors differ from these."
)
_NOT_FOR_A_STUDY = (
    "--column, --unit and --perplexity are for other people's tables, not for a study. "
    "It takes only one --column loss=HEADER, for one of its scores."
)
_SHADOWED_PAPER_NOTE = f"Read the study in ./{PAPER}, not the published table. For that one, work in another folder."


def read_source(
    source: str | Path | Sequence[str | Path],
    columns: ColumnMap,
    units: Mapping[str, str | float],
    filters: Sequence[Filter],
    perplexity: bool,
    higher_is_better: bool = False,
) -> tuple[Runs, list[Filter]]:
    """Reads one source, or reads several and merges them.

    Args:
        source: Each is a study's folder, a table, or `"paper"`.
        columns: A header by role, for the tables. That of the loss may also name one of a study's scores.
        units: A unit by role, for the tables.
        filters: Comparisons that every row must pass.
        perplexity: Whether the tables hold perplexities.
        higher_is_better: Whether the loss's column holds a score of which more is better.

    Returns:
        The runs, and the filters that are left for `select` because they name a role.
    """
    sources = list(source) if isinstance(source, Sequence) and not isinstance(source, str) else [source]
    if not sources:
        raise UserError("Give at least one source: a study's folder, a table, or `paper`.")
    options = TableOptions(columns, units, perplexity, filters, higher_is_better)
    has_table = any(not _is_folder(one) for one in sources)
    losses = options.columns.get("loss", [])
    if not has_table and set(columns) - {"loss"}:
        raise UserError(_NOT_FOR_A_STUDY)
    read = [_read_one(one, options, filters) for one in sources]
    if (len(losses) > 1 or units or perplexity) and (not has_table or all(part.is_ours for part in read)):
        raise UserError(_NOT_FOR_A_STUDY)

    # A source that is named twice is there once.
    parts = list({part.source: part for part in read}.values())
    if len(losses) == 1 or higher_is_better:
        wanted = losses[0] if losses else "loss"
        headers = [score.header for part in parts for score in scores_among(part.frame)]
        # Beside a table, the header may be meant for that table alone.
        is_for_all = not has_table or higher_is_better or find_header(wanted, headers)
        parts = [with_loss(part, wanted, higher_is_better) if is_for_all and part.is_ours else part for part in parts]
    runs = parts[0] if len(parts) == 1 else merge(parts)
    return runs, options.role_filters


def _means_the_paper(source: str | Path) -> bool:
    """A folder named `paper` may just as well hold a manuscript, so only a study in it takes precedence."""
    return source == PAPER and not is_study_folder(locate(PAPER))


def _is_folder(source: str | Path) -> bool:
    return not _means_the_paper(source) and locate(source).is_dir()


def _read_one(source: str | Path, options: TableOptions, filters: Sequence[Filter]) -> Runs:
    if _means_the_paper(source):
        return _read_paper(options)
    path = locate(source)
    if not path.exists():
        raise UserError(f"{source} does not exist. Give a study's folder, a table, or `paper`.")
    if not path.is_dir():
        return read_file(path, options)
    runs = read_folder(path, TableOptions(filters=filters))
    if source == PAPER:
        runs.warnings.append(_SHADOWED_PAPER_NOTE)
    return runs


def _read_paper(options: TableOptions) -> Runs:
    resource = importlib.resources.files("analysis.sources") / "paper_table2.csv"
    with importlib.resources.as_file(resource) as path:
        runs = read_file(path, options)
    return dataclasses.replace(runs, source=PAPER, notes=[_PAPER_NOTE], provenance={"source": _PAPER_CITATION})
