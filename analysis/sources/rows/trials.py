"""Rows of one cell that differ in a hyperparameter are tuning trials. Only the best trial's rows count."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from analysis.sources.names import listing
from analysis.sources.rows.values import is_finished
from analysis.sources.run_table import BLANK
from attnres_jax.records.status import Status

_CELL = ["variant", "cell"]
# These say nothing about the settings of a trial.
NOT_ENDED = (Status.PENDING, Status.RUNNING, Status.INTERRUPTED, Status.MISSING)
# A trial that loses this share of its seeds is unstable. The mean of its survivors would flatter it.
_UNSTABLE_SHARE = 0.5
_VALUES_TO_BRACKET = 3


class BestTrials(NamedTuple):
    """The outcome of choosing among trials."""

    kept: pd.DataFrame
    """The rows of each cell's best trial, and those of the cells that had no trials."""

    trials: pd.DataFrame
    """The trials of the learning rate, at each cell's best values of the other settings."""

    swept: tuple[str, ...]
    """The settings that vary within a cell."""


def varying_within(frame: pd.DataFrame, keys: Sequence[str], settings: Sequence[str]) -> list[str]:
    """Returns those of `settings` that have several values among rows with the same `keys`."""
    present = [setting for setting in settings if setting in frame]
    return [setting for setting in present if (_count_values(frame, keys, setting) > 1).any()]


def keys_in(frame: pd.DataFrame, column: str) -> list[str]:
    """Returns the dotted keys that a study's rows list in a column such as `tuned`."""
    lists = frame[column].dropna().unique() if column in frame else []
    return list(dict.fromkeys(key for keys in lists for key in str(keys).split()))


def tuned_by_study(runs: pd.DataFrame, trials: pd.DataFrame, settings: Sequence[str]) -> list[str]:
    """Returns the settings that a study tuned. Its reported runs name them too, for when they travel alone."""
    has_tuned_rates = "lr_basis" in runs and runs.lr_basis.notna().any()
    named = [*(["lr"] if has_tuned_rates else []), *keys_in(runs, "tuned")]
    varying = varying_within(trials, ["variant", "size"], settings)
    return [setting for setting in settings if setting in named or setting in varying]


def keep_best_trials(frame: pd.DataFrame, settings: Sequence[str], warnings: list[str]) -> BestTrials:
    """Chooses in each cell, and for each variant by itself, the values of `settings` with the lowest mean loss."""
    swept = varying_within(frame, _CELL, settings)
    if not swept:
        return BestTrials(frame, pd.DataFrame(), ())
    is_trial = pd.Series(False, frame.index)
    for setting in swept:
        is_trial |= _count_values(frame, _CELL, setting) > 1
    trials = frame[is_trial]

    ranking = _rank(trials, swept)
    best = ranking.drop_duplicates(_CELL)
    warnings.append(
        f"Rows that differ in {listing(swept)} are trials, not seeds: kept the best in each of {len(best)} cells. "
        "Picking the best of noisy runs flatters it."
    )
    _warn_of_instability(ranking, best, swept, warnings)
    _warn_of_unequal_effort(ranking, warnings)
    for setting in swept:
        _warn_of_edges(ranking, best, setting, warnings)

    kept = frame[~is_trial | _agrees(frame, best, swept)]
    if "lr" not in swept:
        return BestTrials(kept, pd.DataFrame(), tuple(swept))
    rate_trials = trials[_agrees(trials, best, [setting for setting in swept if setting != "lr"])]
    return BestTrials(kept, rate_trials.assign(size=rate_trials.cell), tuple(swept))


def _count_values(frame: pd.DataFrame, keys: Sequence[str], setting: str) -> pd.Series:
    values = frame[setting].mask(frame[setting].isin([BLANK]))
    return values.groupby([frame[key] for key in keys]).transform("nunique")


def _rank(trials: pd.DataFrame, swept: Sequence[str]) -> pd.DataFrame:
    """Returns a row for each cell and combination of settings, with a cell's best first."""
    finished = is_finished(trials)
    outcomes = trials[[*_CELL, *swept]].assign(
        loss=trials.loss.where(finished),
        lost_share=(~finished).astype(float).mask(trials.status.isin(NOT_ENDED)),
    )
    ranking = outcomes.groupby([*_CELL, *swept], dropna=False).mean().reset_index()
    ranking["instability"] = ranking.lost_share.where(ranking.lost_share >= _UNSTABLE_SHARE, 0.0)
    ranking["has_no_loss"] = ranking.loss.isna()
    return ranking.sort_values(["has_no_loss", "instability", "loss"], kind="stable")


def _agrees(frame: pd.DataFrame, best: pd.DataFrame, settings: Sequence[str]) -> np.ndarray:
    """Marks the rows that have their cell's best values of `settings`."""
    keys = [*_CELL, *settings]
    return frame[keys].merge(best[keys], how="left", indicator="found").found.eq("both").to_numpy()


def _warn_of_instability(ranking: pd.DataFrame, best: pd.DataFrame, swept: Sequence[str], warnings: list[str]) -> None:
    lowest = ranking.dropna(subset="loss").sort_values("loss", kind="stable").drop_duplicates(_CELL)
    passed_over = lowest[~lowest.index.isin(best.index)]
    if passed_over.empty:
        return
    described = []
    for _, trial in passed_over.sort_index().iterrows():
        values = " and ".join(f"{setting} {trial[setting]}" for setting in swept)
        described.append(f"{trial.variant} at {trial.cell} with {values}")
    warnings.append(
        f"Passed over trials that lost half of their seeds or more, although the survivors had the lowest loss: "
        f"{listing(described, 5)}."
    )


def _warn_of_unequal_effort(ranking: pd.DataFrame, warnings: list[str]) -> None:
    counts = ranking.groupby(_CELL).size().groupby("cell")
    unequal = int((counts.nunique() > 1).sum())
    if unequal:
        warnings.append(f"In {unequal} cell(s) one variant had more trials than another, which favours it.")


def _warn_of_edges(ranking: pd.DataFrame, best: pd.DataFrame, setting: str, warnings: list[str]) -> None:
    """Warns where the best value of a numeric setting is the smallest or largest that was tried."""
    values = pd.to_numeric(ranking[setting], errors="coerce")
    grids = values.groupby([ranking.variant, ranking.cell])
    tried = grids.transform("nunique")[best.index]
    is_extreme = ((values == grids.transform("min")) | (values == grids.transform("max")))[best.index]
    can_bracket = tried >= _VALUES_TO_BRACKET

    name, plural = ("LR", "rates") if setting == "lr" else (setting, f"values of {setting}")
    on_edge = (can_bracket & is_extreme).sum()
    if on_edge:
        warnings.append(
            f"The best {name} lies on the edge of its grid in {on_edge} of {can_bracket.sum()} cells. "
            "Those cells may be undertuned, which biases the exponents."
        )
    with_two = (tried == 2).sum()
    if with_two:
        warnings.append(f"{with_two} cell(s) tried only two {plural}, which cannot bracket the best.")
