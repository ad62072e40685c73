"""Rows that stand in the same place: one variant, one cell and one seed."""

import numpy as np
import pandas as pd

from analysis.sources.differences import known_values
from analysis.sources.names import listing
from analysis.sources.rows.trials import varying_within
from analysis.sources.rows.values import is_finished
from analysis.sources.run_table import Runs
from analysis.sources.versions import check_one_function
from attnres_jax.base.errors import UserError
from attnres_jax.records.status import Status
from attnres_jax.records.study import SHARED_BY_ALL

_PLACE = ["variant", "cell", "seed"]
# A spreadsheet keeps 15 digits of a loss.
_SAME_LOSS = 1e-9
# These give way to a source in which the run has ended. A run that diverged would diverge again.
_WITHOUT_OUTCOME = (Status.MISSING, Status.FAILED, Status.PENDING, Status.RUNNING, Status.INTERRUPTED)


def once_across_sources(source: Runs, frame: pd.DataFrame, warnings: list[str]) -> pd.DataFrame:
    """Counts a run that several sources hold once, and refuses sources that contradict each other."""
    if "origin" not in frame:
        return frame
    check_one_function(frame[~frame.status.isin(_WITHOUT_OUTCOME)])
    if source.is_ours:
        _check_same_experiment(source, frame)
    # In anyone's table, trials and named runs share a place without being the same run.
    identity = [] if source.is_ours else ["lr", "step", "run", *source.settings]
    keys = [*_PLACE, *(column for column in identity if column in frame)]

    dropped: list[int] = []
    twice_finished = 0
    for _, rows in frame[frame.duplicated(keys, keep=False)].groupby(keys, dropna=False, sort=False):
        ended = rows[~rows.status.isin(_WITHOUT_OUTCOME)]
        _check_same_outcome(source, ended)
        kept_origin = (rows if ended.empty else ended).origin.iloc[0]
        dropped += list(rows.index[rows.origin != kept_origin])
        if ended[is_finished(ended)].origin.nunique() > 1:
            twice_finished += 1
    if twice_finished:
        warnings.append(f"{twice_finished} run(s) stand in more than one source, and count once.")
    return frame.drop(index=dropped)


def without_copies(source: Runs, frame: pd.DataFrame, warnings: list[str]) -> pd.DataFrame:
    """Drops exact copies of rows. Other rows in one place are repeats, unless the table suggests otherwise."""
    is_copy = frame.duplicated([*_PLACE, "loss"])
    if is_copy.any():
        warnings.append(f"Dropped exact copies of earlier rows: {listing(_row_numbers(frame[is_copy]))}.")
    frame = frame[~is_copy]

    repeats = frame[frame.duplicated(_PLACE, keep=False)]
    if repeats.empty:
        return frame
    first = repeats.iloc[0]
    rows = listing(_row_numbers(repeats[(repeats[_PLACE] == first[_PLACE]).all(axis=1)]))
    telling = varying_within(repeats, _PLACE, source.possible_settings)
    advice = _advice(telling)
    # Runs on different data are refused later, and with a better message.
    differ_in_data = any(frame[field].nunique() > 1 for field in SHARED_BY_ALL if field in frame)
    if first.seed and not differ_in_data:
        raise UserError(f"{source.source}, rows {rows}: one variant, size and seed with several losses. {advice}")
    if telling and frame.variant.nunique() > 1 and not differ_in_data:
        raise UserError(
            f"{source.source}, rows {rows}: one variant and size with several losses. The verdict depends on whether "
            f"they are trials, of which the best counts, or repeats, which are averaged. {advice}"
        )
    warnings.append(f"Rows such as {rows} have one variant and size, and are averaged as repeats. {advice}")
    return frame


def _advice(telling: list[str]) -> str:
    if not telling:
        return "If a column tells them apart, use --where, or give it a role with --column."
    return (
        f"They differ in {listing(map(repr, telling))}. Give --column 'setting={telling[0]}' for trials or "
        f"--column 'seed={telling[0]}' for repeats, or choose rows with --where."
    )


def _row_numbers(frame: pd.DataFrame) -> list[str]:
    return known_values(frame.row) if "row" in frame else []


def _check_same_experiment(source: Runs, frame: pd.DataFrame) -> None:
    """Within one study a variant and a size mean one thing. They must mean the same in all of its sources."""
    settings = [column for column in ("params", "tokens", "lr", *source.settings) if column in frame]
    for (variant, size), rows in frame[is_finished(frame)].groupby(["variant", "size"], sort=False):
        if rows.origin.nunique() < 2:
            continue
        for setting in settings:
            by_origin = {origin: known_values(values) for origin, values in rows.groupby("origin")[setting]}
            known = {origin: values for origin, values in by_origin.items() if values}
            if len({frozenset(values) for values in known.values()}) > 1:
                described = " and ".join(f"{listing(values, 3)} in {origin}" for origin, values in known.items())
                raise UserError(
                    f"The sources are not of one study: {variant} at size {size} has {setting} {described}. "
                    "Fit them apart, or leave those runs out with --where."
                )


def _check_same_outcome(source: Runs, rows: pd.DataFrame) -> None:
    by_origin = [of_origin.sort_values("loss") for _, of_origin in rows.groupby("origin", sort=False)]
    for other in by_origin[1:]:
        first = by_origin[0]
        losses = [of_origin.loss.where(is_finished(of_origin)).to_numpy() for of_origin in (first, other)]
        if len(first) == len(other) and np.allclose(losses[0], losses[1], rtol=_SAME_LOSS, atol=0, equal_nan=True):
            continue
        raise UserError(
            f"The sources disagree about one run: {_outcome(source, first.iloc[0])}, but "
            f"{_outcome(source, other.iloc[0])}. If these are different runs, give them different seeds or variants. "
            "Otherwise leave out one source, or that run with --where."
        )


def _outcome(source: Runs, run: pd.Series) -> str:
    outcome = f"the loss {run.loss:.10g}" if run.status == Status.FINISHED else f"the status {run.status}"
    return f"{source.place(run)} has {outcome}"
