"""Reading the runs from whatever the user named: a study's folder, a table or `paper`."""

import importlib.resources
from collections.abc import Mapping
from pathlib import Path

from analysis.sources.study_tables import read_published
from analysis.sources.runs import Runs
from analysis.sources.study_folder import RESULTS, read_study
from analysis.sources.tables.columns import ColumnMap
from analysis.sources.tables.filters import Filter
from analysis.sources.tables.read import read_table
from attnres_jax.records import STUDY, UserError, locate

PAPER = "paper"
_PAPER_NOTE = (
    "The paper's own fits use a compute axis that it does not define, 1.2 to 1.4 times 6ND, "
    "so their prefactors differ from these."
)


def read_source(
    source: str | Path, columns: ColumnMap, units: Mapping[str, str | float], filters: list[Filter], perplexity: bool
) -> tuple[Runs, list[Filter]]:
    if not isinstance(source, str | Path) and isinstance(source, list | tuple):
        (source,) = source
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
