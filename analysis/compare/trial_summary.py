"""What a study's tuning cost, and how clearly its choices won.

A *point* is one combination of the tuned settings at one size, for one variant. Its loss is the mean over its trials,
which differ in their seed, less what each seed adds. A *neighbour* is a point that differs from the chosen one in a
single setting.
"""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from analysis.compare.record import Effort
from analysis.fits.estimates import Estimate
from analysis.sources.rows.cells import model_of
from analysis.sources.rows.trials import NOT_ENDED
from analysis.sources.run_table import Runs
from analysis.sources.scores import with_main_loss
from analysis.sources.selection import Selection
from attnres_jax.records.status import UNSTABLE, Status
from attnres_jax.records.study import RETREAT

LOWER = "lower"
HIGHER = "higher"
_CELL = ["variant", "size"]
# Seeds of a stable run differ by a few per cent of the loss at most, and a trial is one of them.
_SHORTFALL = 1.1
# A variant is unstable at a size if the deviation between its seeds exceeds both of these.
_UNSTABLE_OVER_MEDIAN = 5
_UNSTABLE_SHARE_OF_LOSS = 0.02
# Further from the chosen rate, in factors of 2, the loss is no longer close to a parabola.
_REACH = 1.5


class Neighbour(NamedTuple):
    """One step from a variant's chosen values, at all the sizes where it was tried."""

    setting: str
    step: str
    """`lower` or `higher` for a number, and otherwise the value itself."""

    values: list[str]
    """What that step leads to. The sizes may have chosen different values."""

    loss_changes: dict[str, float]
    """At each size, its loss minus that of the chosen values. It is NaN where it diverged."""

    ties: int | None
    """At how many sizes it lost by less than the seeds' noise. It is None if that noise is not known."""

    @property
    def loss_change(self) -> float:
        """The mean over the sizes. It is NaN if it diverged at any."""
        return float(np.mean(list(self.loss_changes.values())))

    @property
    def sizes(self) -> int:
        """At how many it was tried."""
        return len(self.loss_changes)

    @property
    def diverged(self) -> int:
        """At how many it diverged."""
        return sum(map(math.isnan, self.loss_changes.values()))


class Shortfall(NamedTuple):
    """A variant whose reported runs at one size ended far above the trials that chose their values."""

    variant: str
    size: str
    trial_loss: float
    median_loss: float


@dataclasses.dataclass(frozen=True)
class TrialSummary:
    """The trials of a study or a table."""

    settings: list[str]
    """Those that were tuned. The rate is `lr`."""

    points: pd.DataFrame
    """A row for each point, from the smallest size: `variant`, `size`, each setting as text, and these columns.

    `loss` is NaN unless all of its trials finished, and `diverged` says whether one diverged or collapsed.
    `is_chosen` marks the winner. `noise` is the deviation of such a loss between seeds, or NaN if no run had several.
    """

    efforts: dict[str, Effort]
    """By variant. It is empty for anyone's table, of whose trials only those of the rate are kept."""

    retreats: dict[tuple[str, str], int] = dataclasses.field(default_factory=dict)
    """By variant and size, the reported runs that collapsed or diverged and so had the rate lowered."""

    shortfalls: list[Shortfall] = dataclasses.field(default_factory=list)
    """The choices that the reported runs did not bear out."""

    def through_choice(self, points: pd.DataFrame, setting: str) -> pd.DataFrame:
        """Returns those points of one variant and size that differ from the chosen one in `setting` at most."""
        others = [other for other in self.settings if other != setting]
        chosen = points[points.is_chosen]
        if chosen.empty:
            return points
        return points[(points[others].to_numpy() == chosen[others].to_numpy()[0]).all(axis=1)]

    def neighbours(self, variant: str) -> list[Neighbour]:
        """Returns each step that was tried from the variant's chosen values."""
        steps: dict[tuple[str, str], list[_Step]] = {}
        for _, points in self.points[self.points.variant == variant].groupby("size", sort=False):
            for setting in self.settings:
                for name, step in _steps(self.through_choice(points, setting), setting):
                    steps.setdefault((setting, name), []).append(step)
        in_order = sorted(steps, key=lambda key: (self.settings.index(key[0]), key[1] != LOWER))
        return [_neighbour(setting, name, steps[setting, name]) for setting, name in in_order]


def summarise_trials(source: Runs, selection: Selection, variants: Sequence[str]) -> TrialSummary | None:
    """Returns what the trials of `variants` show, or None if none of them has ended."""
    trials = selection.trials
    if trials.empty or "lr" not in trials or (source.is_score and source.trials.empty):
        return None
    trials = trials[trials.variant.isin(variants) & ~trials.status.isin(NOT_ENDED)]
    if trials.empty:
        return None
    settings = [setting for setting in dict.fromkeys(["lr", *selection.swept]) if setting in trials]
    trials = _with_texts(trials.sort_values("flops", kind="stable"), settings)

    points = _points(trials, settings)
    points["is_chosen"] = _are_chosen(points, source, settings)
    runs = with_main_loss(selection.all_runs)  # Tuning went by that.
    points["noise"] = _noise_of_a_run(runs, points[_CELL]) / np.sqrt(points.seeds)
    if source.trials.empty:
        return TrialSummary(settings, points, efforts={})

    points["loss"] = _points(_without_seed_effects(trials, points, settings), settings).loss
    is_retreat = trials.reindex(columns=["searched"]).searched.isin([RETREAT])
    searched = trials[~is_retreat]
    efforts = {variant: _effort(searched[searched.variant == variant], settings) for variant in variants}
    retreats = collections.Counter(zip(trials.variant[is_retreat], trials["size"][is_retreat], strict=True))
    return TrialSummary(settings, points, efforts, dict(retreats), _shortfalls(points, runs))


def _shortfalls(points: pd.DataFrame, runs: pd.DataFrame) -> list[Shortfall]:
    """The median leaves single outliers aside."""
    medians = runs.groupby(["variant", "cell"]).loss.median()
    shortfalls = []
    for variant, size, trial_loss in points.loc[points.is_chosen, [*_CELL, "loss"]].to_numpy():
        median_loss = medians.get((variant, size), math.nan)
        if median_loss > _SHORTFALL * trial_loss:
            shortfalls.append(Shortfall(variant, size, trial_loss, median_loss))
    return shortfalls


def _with_texts(frame: pd.DataFrame, settings: Sequence[str]) -> pd.DataFrame:
    """Spells the settings so that equal values are equal texts. One that a variant lacks is blank."""

    def text(value: object) -> str:
        if pd.isna(value):
            return ""
        return f"{value:.12g}" if isinstance(value, float) else str(value)

    known = frame.reindex(columns=settings)
    return frame.assign(**{setting: [text(value) for value in known[setting]] for setting in settings})


def _points(trials: pd.DataFrame, settings: Sequence[str]) -> pd.DataFrame:
    outcomes = trials[[*_CELL, *settings]].assign(
        loss=trials.loss.where(trials.status == Status.FINISHED), diverged=trials.status.isin(UNSTABLE)
    )
    by_point = outcomes.groupby([*_CELL, *settings], sort=False)
    points = by_point.agg(
        loss=("loss", "mean"), losses=("loss", "count"), seeds=("loss", "size"), diverged=("diverged", "any")
    ).reset_index()
    return points.assign(loss=points.loss.where(points.losses == points.seeds)).drop(columns="losses")


def _without_seed_effects(trials: pd.DataFrame, points: pd.DataFrame, settings: Sequence[str]) -> pd.DataFrame:
    """Takes from each loss what its seed added to the chosen point's, as only some points have the further seeds."""
    if "seed" not in trials:
        return trials
    chosen = trials.merge(points.loc[points.is_chosen, [*_CELL, *settings]])
    chosen["effect"] = chosen.loss - chosen.groupby(_CELL).loss.transform("mean")
    effects = trials.join(chosen.groupby([*_CELL, "seed"]).effect.mean(), on=[*_CELL, "seed"]).effect
    return trials.assign(loss=trials.loss - effects.fillna(0))


def _are_chosen(points: pd.DataFrame, source: Runs, settings: Sequence[str]) -> np.ndarray:
    """A study's reported runs show what it chose. Where they do not, the point with the lowest loss counts."""
    reported = source.frame if not source.trials.empty else source.frame.iloc[:0]
    reported = _with_texts(reported.reindex(columns=[*_CELL, *settings]), settings)
    if "horizon" in source.frame:
        # The trials of one horizon choose for all.
        points = points.assign(size=points["size"].map(model_of))
        reported = reported.assign(size=reported["size"].map(model_of))
    choices = set(reported.itertuples(index=False, name=None))
    is_reported = pd.Series([point in choices for point in points[[*_CELL, *settings]].itertuples(index=False)])
    ranking = points.assign(is_other=~is_reported).sort_values(["is_other", "loss"], kind="stable")
    winners = ranking.drop_duplicates(_CELL)
    return points.index.isin(winners.index[winners.loss.notna()])


def _noise_of_a_run(runs: pd.DataFrame, points: pd.DataFrame) -> pd.Series:
    """Returns the deviation of a run's loss between the reported seeds at each point's size, or else over all sizes.

    The variants are pooled. But one that is unstable keeps its own deviation, which would make a tie of every trial.
    """
    by_cell = runs.groupby(["variant", "cell"]).loss
    cells = pd.DataFrame({"dof": by_cell.count() - 1, "deviation": by_cell.std(), "loss": by_cell.median()})
    cells = cells[cells.dof > 0]
    if cells.empty:
        return pd.Series(math.nan, points.index)
    usual_at_most = np.maximum(_UNSTABLE_OVER_MEDIAN * cells.deviation.median(), _UNSTABLE_SHARE_OF_LOSS * cells.loss)
    is_unstable = cells.deviation > usual_at_most

    stable = cells[~is_unstable]
    by_size = stable.assign(squares=stable.dof * stable.deviation**2).groupby("cell").sum()
    variances = points["size"].map(by_size.squares / by_size.dof).fillna(by_size.squares.sum() / by_size.dof.sum())
    own_deviations = points.join(cells.deviation[is_unstable], on=_CELL).deviation
    return own_deviations.fillna(np.sqrt(variances))


def _effort(trials: pd.DataFrame, settings: Sequence[str]) -> Effort:
    searched = [setting for setting in settings if (trials.groupby("size")[setting].nunique() > 1).any()]
    seconds = trials.seconds.sum(min_count=1) if "seconds" in trials else math.nan
    return Effort(trials=len(trials), flops=trials.flops.sum(), seconds=seconds, settings=searched)


class _Step(NamedTuple):
    """A neighbour at one size."""

    size: str
    value: str
    loss_change: float
    noise: float


def _steps(line: pd.DataFrame, setting: str) -> Iterator[tuple[str, _Step]]:
    """Yields the neighbours among points that differ only in `setting`: the nearest numbers, or all other values."""
    if not line.is_chosen.any():
        return
    chosen = line.index[line.is_chosen][0]
    numbers = pd.to_numeric(line[setting], errors="coerce")
    # A value such as null stands beside the numbers, and not between them.
    is_named = numbers.isna() | math.isnan(numbers[chosen])
    named = {line[setting][index]: index for index in line.index[is_named] if index != chosen}
    below = numbers[numbers < numbers[chosen]]
    above = numbers[numbers > numbers[chosen]]
    if len(below):
        named[LOWER] = below.idxmax()
    if len(above):
        named[HIGHER] = above.idxmin()
    for name, index in named.items():
        point = line.loc[index]
        if point.diverged or not math.isnan(point.loss):
            yield name, _Step(point["size"], point[setting], point.loss - line.loss[chosen], point.noise)


def _neighbour(setting: str, name: str, steps: Sequence[_Step]) -> Neighbour:
    is_noise_known = not any(math.isnan(step.noise) for step in steps)
    return Neighbour(
        setting=setting,
        step=name,
        values=list(dict.fromkeys(step.value for step in steps)),
        loss_changes={step.size: step.loss_change for step in steps},
        ties=sum(bool(step.loss_change < step.noise) for step in steps) if is_noise_known else None,
    )


def rate_sensitivity(tuning: TrialSummary, variant: str) -> Estimate:
    """Returns the loss that a rate costs which is off the best by a factor of 2, as a mean over the tuned sizes.

    It is the bend of a parabola in the log of the rate. The loss at the next rate that was tried would not do, as that
    rate lies nearer for a variant that spent spare trials on finer ones.

    It is infinite if a rate next to a chosen one diverged, and NaN if no choice has a trial on both sides.
    """
    bends = []
    for _, points in tuning.points[tuning.points.variant == variant].groupby("size", sort=False):
        near = _near_the_choice(tuning.through_choice(points, "lr"))
        if near.diverged.any():
            return Estimate(math.inf)
        if len(near):
            bends.append(_bend(near))
    if not bends:
        return Estimate(math.nan)
    value = np.mean([bend.value for bend in bends])
    error = math.hypot(*(bend.error for bend in bends)) / len(bends)
    return Estimate.student(float(value), error, dof=math.inf)


def _near_the_choice(line: pd.DataFrame) -> pd.DataFrame:
    """Returns the points that the parabola goes through, with their `doublings` of the chosen rate, or none."""
    line = line.assign(lr=pd.to_numeric(line.lr, errors="coerce"))
    line = line[(line.lr > 0) & (line.diverged | line.loss.notna())]
    if not line.is_chosen.any():
        return line.iloc[:0]
    doublings = np.log2(line.lr / line.lr[line.is_chosen].iloc[0])
    below = doublings[doublings < 0]
    above = doublings[doublings > 0]
    if below.empty or above.empty:
        return line.iloc[:0]
    is_near = doublings.between(min(below.max(), -_REACH), max(above.min(), _REACH))
    return line.assign(doublings=doublings)[is_near]


def _bend(points: pd.DataFrame) -> Estimate:
    """Returns the factor of the square in a least-squares parabola, with the error that the seeds' noise gives it."""
    weights = np.linalg.pinv(np.vander(points.doublings.to_numpy(), 3))[0]
    error = np.linalg.norm(weights * points.noise.to_numpy())
    return Estimate(float(weights @ points.loss.to_numpy()), error=float(error))
