"""Reading the runs from whatever the user named: folders of a study, tables, or the name of a published one."""

import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from analysis.sources.merging import merge
from analysis.sources.published import PUBLISHED, read_published
from analysis.sources.run_table import Runs
from analysis.sources.scores import scores_among, with_loss
from analysis.sources.study_folder import is_study_folder, read_file, read_folder
from analysis.sources.tables.raw_table import find_header
from analysis.sources.tables.table_options import ColumnMap, Filter, TableOptions
from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import locate

type Source = str | Path | pd.DataFrame

_SOURCES = "a study's folder, a table, `paper` or `depthbench`"
_DATA_FRAME = "the DataFrame"
_NOT_FOR_A_STUDY = (
    "--column, --unit and --perplexity are for other people's tables, not for a study. "
    "It takes only one --column loss=HEADER, for one of its scores."
)


def read_source(
    source: Source | Sequence[Source],
    columns: ColumnMap,
    units: Mapping[str, str | float],
    filters: Sequence[Filter],
    perplexity: bool,
    higher_is_better: bool = False,
) -> tuple[Runs, list[Filter]]:
    """Reads one source, or reads several and merges them.

    Args:
        source: Each is a study's folder, a table, or a key of `PUBLISHED`.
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
        raise UserError(f"Give at least one source: {_SOURCES}.")
    options = TableOptions(columns, units, perplexity, filters, higher_is_better)
    has_table = any(not _is_folder(one) for one in sources)
    losses = options.columns.get("loss", [])
    if not has_table and set(columns) - {"loss"}:
        raise UserError(_NOT_FOR_A_STUDY)
    names = [f"{_DATA_FRAME} {number}" for number in range(1, len(sources) + 1)] if len(sources) > 1 else [_DATA_FRAME]
    read = [_read_one(one, name, options, filters) for one, name in zip(sources, names, strict=True)]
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


def _is_published(source: str | Path) -> bool:
    """A folder named `paper` may just as well hold a manuscript, so only a study in it takes precedence."""
    return source in PUBLISHED and not is_study_folder(locate(source))


def _is_folder(source: Source) -> bool:
    return not isinstance(source, pd.DataFrame) and not _is_published(source) and locate(source).is_dir()


def _read_one(source: Source, name_of_frame: str, options: TableOptions, filters: Sequence[Filter]) -> Runs:
    if isinstance(source, pd.DataFrame):
        return _read_frame(source, name_of_frame, options)
    if _is_published(source):
        return read_published(str(source), options)
    path = locate(source)
    if not path.exists():
        raise UserError(f"{source} does not exist. Give {_SOURCES}.")
    if not path.is_dir():
        return read_file(path, options)
    runs = read_folder(path, TableOptions(filters=filters))
    if source in PUBLISHED:
        runs.warnings.append(
            f"Read the study in ./{source}, not the published table. For that one, work in another folder."
        )
    return runs


def _read_frame(frame: pd.DataFrame, name: str, options: TableOptions) -> Runs:
    """Through a file, it meets the same rules and limits as any table. An index that has a name is a column."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "frame.csv")
        frame.to_csv(path, index=any(frame.index.names))
        try:
            runs = read_file(path, options)
        except UserError as error:
            raise UserError(str(error).replace(str(path), name)) from None
    provenance = {key: text.replace(str(path), name).replace(path.name, name) for key, text in runs.provenance.items()}
    return dataclasses.replace(runs, source=name, provenance=provenance)
