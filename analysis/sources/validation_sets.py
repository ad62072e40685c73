"""A study's further validation sets: their columns, and fitting one of them in place of the main loss."""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping

import pandas as pd

from analysis.sources.names import listing
from analysis.sources.run_table import LossUnit, Runs
from analysis.sources.tables.raw_table import find_header
from attnres_jax.base.errors import UserError
from attnres_jax.records.run import EvalScore

_SCORE_COLUMN = re.compile(r"eval\.(?P<name>.+)\.(?P<measure>loss|bpb)")
_UNITS = {"loss": LossUnit.NATS, "bpb": LossUnit.BITS_PER_BYTE}


def column_of(name: str, measure: str) -> str:
    """Returns the header for the `loss`, the `bpb` or the `fingerprint` of the validation set `name`."""
    return f"eval.{name}.{measure}"


def as_columns(scores: Mapping[str, EvalScore]) -> dict[str, float | str]:
    """Returns one run's cells."""
    cells: dict[str, float | str] = {}
    for name, score in scores.items():
        cells[column_of(name, "loss")] = score.loss
        cells[column_of(name, "bpb")] = math.nan if score.bits_per_byte is None else score.bits_per_byte
        cells[column_of(name, "fingerprint")] = score.fingerprint
    return cells


def score_columns(headers: Iterable[str]) -> list[str]:
    """Returns those of the headers that hold a loss or bits per byte."""
    return [header for header in headers if _SCORE_COLUMN.fullmatch(header)]


def with_loss(study: Runs, wanted: str) -> Runs:
    """Returns the study with the column `wanted` as the loss of its runs and trials.

    Raises:
        UserError: It has no such column, or the column is empty.
    """
    choices = ["loss", *score_columns(study.frame)]
    header = find_header(wanted, choices)
    if header is None:
        raise UserError(f"--column: {study.source} has no loss '{wanted}'. Choose from: {listing(choices, 30)}.")
    column = _SCORE_COLUMN.fullmatch(header)
    if column is None:
        return study
    if study.frame[header].isna().all():
        raise UserError(
            f"{study.source}: no run has a value for '{header}'. Bits per byte need a corpus whose tokenizer is known."
        )

    def swapped(frame: pd.DataFrame) -> pd.DataFrame:
        if frame.empty:
            return frame
        # The fairness check must now ask whether all runs were scored on the same text of this set.
        fingerprints = frame.get(column_of(column["name"], "fingerprint"), "")
        return frame.assign(loss=frame.get(header, math.nan), eval_set=fingerprints)

    return dataclasses.replace(
        study,
        frame=swapped(study.frame),
        trials=swapped(study.trials),
        loss_unit=_UNITS[column["measure"]],
        validation_set=column["name"],
        provenance=study.provenance | {"loss": header},
    )
