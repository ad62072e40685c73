"""Which rows have a loss, and whether their values can be used."""

import numpy as np
import pandas as pd

from analysis.sources.run_table import Runs
from analysis.sources.tables.roles import SCALE
from analysis.sources.tables.size_limits import MAX_VARIANTS
from attnres_jax.base.errors import UserError
from attnres_jax.records.status import Status

NOT_A_VARIANT = "A column of run names is not a variant."


def with_status(frame: pd.DataFrame) -> pd.DataFrame:
    """Gives each row a status. Only a row with a finite loss can be finished."""
    status = frame["status"] if "status" in frame else pd.Series(Status.FINISHED.value, frame.index)
    lacks_loss = (status == Status.FINISHED) & ~np.isfinite(frame.loss)
    return frame.assign(status=status.mask(lacks_loss, Status.NO_LOSS.value))


def is_finished(frame: pd.DataFrame) -> pd.Series:
    """Marks the rows that may be fitted."""
    return frame.status == Status.FINISHED


def check_variant_count(source: Runs, frame: pd.DataFrame) -> None:
    """Refuses more variants than a report can hold."""
    count = len(set(frame.get("variant", ())) - {""})
    if count > MAX_VARIANTS:
        raise UserError(
            f"{source.source} has {count} variants, over the limit of {MAX_VARIANTS}. {NOT_A_VARIANT} "
            "Name the right column with --column variant=HEADER, or choose rows with --where."
        )


def check_values(source: Runs, frame: pd.DataFrame) -> None:
    """Refuses a finished run whose loss or scale is not positive, or which lacks a value that the others have."""
    finished = frame[is_finished(frame)]

    def refuse(faulty: pd.Series, problem: str, role: str) -> None:
        if faulty.any():
            run = finished[faulty].iloc[0]
            raise UserError(f"{source.source}, {source.place(run)}: {problem.format(role=role, value=run[role])}")

    for role in ("loss", *SCALE):
        if role in frame:
            refuse(finished[role] <= 0, "{role} must be positive, got {value:g}.", role)
            refuse(~np.isfinite(finished[role]), "the run has a loss but no {role}.", role)
    for role in ("variant", "size"):
        if role in frame:
            refuse(finished[role] == "", "the {role} is blank. Fill it in on every row.", role)
