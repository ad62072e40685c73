"""A study's scores beyond its loss: their columns, and fitting one of them in place of the loss.

A corpus or a task has a column `eval.NAME.MEASURE` for each of its numbers, and further ones that say how they were
taken. So a study's table holds all that is needed to compare them.
"""

import dataclasses
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import pandas as pd

from analysis.sources.names import listing
from analysis.sources.run_table import LossUnit, Runs
from analysis.sources.tables.raw_table import find_header
from attnres_jax.base.errors import UserError
from attnres_jax.records.run import Result
from attnres_jax.records.scores import Scores, score_label

# Where a score has taken the place of the loss, the loss that tuning went by is in this column.
MAIN_LOSS = "main_loss"
BITS_PER_BYTE = "bits_per_byte"
POSITION = "loss_up_to_position."

_COLUMN = re.compile(r"eval\.(?P<name>.+)\.(?P<measure>[^.]+)")
_TEXTS = ("fingerprint", "conditions", "higher_is_better")
_NUMBERS = ("questions", "chance")
# The measures that are losses, and so have a law. The harness has the last for whole texts.
_UNITS = {"loss": LossUnit.NATS, "bpb": LossUnit.BITS_PER_BYTE, BITS_PER_BYTE: LossUnit.BITS_PER_BYTE}


class Score(NamedTuple):
    """One column of scores."""

    name: str
    """That of its corpus or task."""

    measure: str

    @property
    def header(self) -> str:
        return column_of(self.name, self.measure)

    @property
    def unit(self) -> LossUnit:
        return _UNITS.get(self.measure, LossUnit.SCORE)

    def cells(self, runs: pd.DataFrame, fact: str) -> pd.Series:
        """Returns one of the columns that say how it was taken. A cell is NaN where that is not known."""
        return runs.get(column_of(self.name, fact), pd.Series(math.nan, runs.index))

    def settings(self, runs: pd.DataFrame) -> pd.Series:
        """Returns a text for each run, which is the same for runs whose scores can be compared."""
        facts = [self.cells(runs, fact).astype(object).fillna("").astype(str) for fact in ("conditions", "fingerprint")]
        return (facts[0] + " " + facts[1]).str.strip()

    def label(self, runs: pd.DataFrame) -> str:
        return score_label(self.name, self.measure, next(iter(self.cells(runs, "conditions").dropna()), ""))

    def is_higher_better(self, runs: pd.DataFrame) -> bool | None:
        """It is None for the earliest scores on tasks, which do not say."""
        if self.unit != LossUnit.SCORE:
            return False
        if self.cells(runs, "fingerprint").isna().all():
            return None
        return any(self.measure in cell.split() for cell in self.cells(runs, "higher_is_better").dropna())


def column_of(name: str, measure: str) -> str:
    return f"eval.{name}.{measure}"


def as_columns(result: Result, scores: Scores) -> dict[str, Any]:
    """Returns one run's cells."""
    cells: dict[str, Any] = {}
    corpora = scores.all_corpora(result)
    for name, score in corpora.items():
        cells[column_of(name, "loss")] = score.loss
        cells[column_of(name, "bpb")] = math.nan if score.bits_per_byte is None else score.bits_per_byte
        cells[column_of(name, "fingerprint")] = score.fingerprint
    for task, found in scores.tasks.items():
        name = f"{task}-task" if task in corpora else task
        metrics = {_as_word(metric): value for metric, value in found.metrics.items() if "stderr" not in metric}
        facts = {fact: getattr(found, fact) for fact in (*_TEXTS, *_NUMBERS)}
        facts["higher_is_better"] = " ".join(map(_as_word, found.higher_is_better))
        cells |= {column_of(name, key): value for key, value in (metrics | facts).items() if value not in (None, "")}
    if scores.bits_per_byte:
        cells[BITS_PER_BYTE] = scores.bits_per_byte
    return cells | {f"{POSITION}{end}": loss for end, loss in scores.loss_by_position.items()}


def scores_among(headers: Iterable[str]) -> list[Score]:
    columns = [column for header in headers if (column := _COLUMN.fullmatch(header))]
    return [Score(*column.groups()) for column in columns if column["measure"] not in (*_TEXTS, *_NUMBERS)]


def number_columns(headers: Iterable[str]) -> list[str]:
    """Returns those of the headers that `as_columns` fills with numbers."""

    def has_numbers(header: str) -> bool:
        column = _COLUMN.fullmatch(header)
        return column["measure"] not in _TEXTS if column else header == BITS_PER_BYTE or header.startswith(POSITION)

    return list(filter(has_numbers, headers))


def one_row_each(frame: pd.DataFrame) -> pd.DataFrame:
    """Returns a row for each run and score, under a name that tells how the score was taken."""
    rows = []
    scores = scores_among(frame)
    for run in frame.to_dict("records") if scores or BITS_PER_BYTE in frame else []:
        values = {"bits per byte": run.get(BITS_PER_BYTE)}
        for score in scores:
            conditions = run.get(column_of(score.name, "conditions"))
            values[score_label(*score, "" if pd.isna(conditions) else conditions)] = run[score.header]
        place = {"variant": run["variant"], "size": run["size"], "seed": _whole(run["seed"])}
        rows += [{**place, "score": name, "value": value} for name, value in values.items() if pd.notna(value)]
    return pd.DataFrame(rows)


def with_loss(study: Runs, wanted: str, higher_is_better: bool) -> Runs:
    """Returns the study with the column `wanted` as the loss of its runs. Its trials keep theirs.

    Raises:
        UserError: It has no such column, the column is empty, or more of it is not better after all.
    """
    scores = {score.header: score for score in scores_among(study.frame)}
    choices = ["loss", *scores]
    header = find_header(wanted, choices)
    if header is None:
        raise UserError(f"--column: {study.source} has no loss '{wanted}'. Choose from: {listing(choices, 30)}.")
    score = scores.get(header)
    is_higher_better = score.is_higher_better(study.frame) if score else False
    if higher_is_better and is_higher_better is False:
        raise UserError(f"--higher-is-better: of '{header}' less is better. Name a score with --column loss=HEADER.")
    if score is None:
        return study
    if study.frame[header].isna().all():
        raise UserError(
            f"{study.source}: no run has a value for '{header}'. Bits per byte need a corpus whose tokenizer is known."
        )
    if is_higher_better is None and not higher_is_better:
        raise UserError(f"'{header}' does not say which way is better. Give --higher-is-better, or evaluate again.")

    # The fairness check must now ask whether all runs were scored on the same text, and in the same way.
    swapped = {MAIN_LOSS: study.frame.loss, "loss": study.frame[header], "eval_set": score.settings(study.frame)}
    return dataclasses.replace(
        study,
        frame=study.frame.assign(**swapped),
        loss_unit=score.unit,
        higher_is_better=bool(is_higher_better or higher_is_better),
        validation_set=score.name,
        provenance=study.provenance | {"loss": header},
    )


def with_main_loss(frame: pd.DataFrame) -> pd.DataFrame:
    """Undoes the swap of `with_loss`, in the rows that had one."""
    return frame.assign(loss=frame[MAIN_LOSS].fillna(frame.loss)) if MAIN_LOSS in frame else frame


def _as_word(metric: str) -> str:
    return re.sub(r"[.\s]", "_", metric)


def _whole(seed: object) -> object:
    """A table gives seeds as text, and a study's records as numbers."""
    return int(seed) if isinstance(seed, str) and seed.isdecimal() else seed
