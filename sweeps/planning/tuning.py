"""Choosing learning rates and other settings from trials, which are runs on seeds of their own.

Nothing here trains or keeps state. `tune` looks at the results so far and says which trials they call for and which
choices they settle. The driver trains those trials and asks again, until no new trial comes up.

This file decides who searches what, and who takes over a result. The search itself is in `search.py`.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from attnres_jax.records.run import Outcome
from attnres_jax.records.status import Status
from attnres_jax.records.study import RATE, ChosenRate, RateBasis
from sweeps.planning.expansion import Cell
from sweeps.planning.grids import Grid, middle_of, round_value
from sweeps.planning.runs import Run
from sweeps.planning.search import Point, Score, Search, advance, score_of
from sweeps.planning.study import Study
from sweeps.planning.study_config import TuningConfig
from sweeps.planning.transfer import nearest_size, transfer_rate

# Gives a trial's validation loss: infinite if it diverged, and None if it has no result.
type LossOf = Callable[[Run], float | None]


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Where tuning stands."""

    trials: list[Run]
    """Every trial that the results so far call for, finished or not."""

    choices: dict[Cell, ChosenRate]
    """The choices that are settled, in the order of the study's cells."""

    searched: list[str] = dataclasses.field(default_factory=list)
    """For each of `trials`, the key whose search called for it, or `SPARE`."""


def tune(study: Study, loss_of: LossOf) -> Tuning:
    """Returns the trials that a study needs and the choices that it can make, given the losses known so far."""
    if study.config.tuning is None:
        return Tuning(trials=[], choices={})
    return _Tuner(study, study.config.tuning, loss_of).tune()


class ReportedRun(NamedTuple):
    """A run whose result the study reports."""

    run: Run
    """The run at its chosen learning rate and settings, or at the untuned ones while none are chosen."""

    is_settled: bool
    """Whether they are final. Until then it has no identity that counts, and so no folder."""


def reported_runs(study: Study, tuning: Tuning) -> list[ReportedRun]:
    """Returns all of a study's reported runs in the order of training, as far as tuning has settled them."""
    reported = []
    for run in study.reported_runs():
        size = run.config.size_name
        variant = run.config.variant
        choice = tuning.choices.get((size, variant))
        if choice is not None:
            tuned_run = study.run(size, variant, run.config.seed, choice.lr, choice.settings)
            reported.append(ReportedRun(tuned_run, is_settled=True))
        else:
            reported.append(ReportedRun(run, is_settled=study.config.tuning is None))
    return reported


def loss_of_outcome(outcome: Outcome | None) -> float | None:
    """Returns what a `LossOf` gives for a trial that ended like this."""
    if outcome is None or not outcome.is_done:
        return None
    return math.inf if outcome.status == Status.DIVERGED else outcome.val_loss


def fewest_trials(study: Study) -> list[Run]:
    """Returns the trials of a search in which no grid grows and every setting keeps its starting value."""
    if study.config.tuning is None:
        return []
    config = study.config.tuning.model_copy(update={"max_extensions": 0})
    middle_rate: Any = middle_of(config.lrs)

    def loss_of(trial: Run) -> float:
        return abs(math.log(trial.config.optimizer.lr) - math.log(middle_rate))

    return _Tuner(study, config, loss_of).tune().trials


class _Tuner:
    """One pass over the results. With `horizons`, its sizes are those at the horizon that is tuned."""

    def __init__(self, study: Study, config: TuningConfig, loss_of: LossOf) -> None:
        self.study = study
        self.config = config
        self.loss_of = loss_of
        self.lenders = study.config.lenders
        self.leaders = [variant for variant, lender in self.lenders.items() if variant == lender]
        self.borrowers = [variant for variant, lender in self.lenders.items() if variant != lender]

        wanted = set(study.branches) if config.sizes is None else {study.trial_size(name) for name in config.sizes}
        self.tuned_sizes = [size for size in study.branches if size in wanted]
        self.other_sizes = [size for size in study.branches if size not in wanted]
        self.nearest = {size: nearest_size(study, size, among=self.tuned_sizes) for size in self.other_sizes}

        self.trials: list[Run] = []
        self.searched: list[str] = []
        self.choices: dict[Cell, ChosenRate] = {}

    def tune(self) -> Tuning:
        for size in self.tuned_sizes:
            self._tune_leaders(size)
            self._tune_borrowers(size)
        known_sizes = self.tuned_sizes
        if self.config.check_size is not None:
            check_size = self.study.trial_size(self.config.check_size)
            self._check_rates(check_size)
            known_sizes = [*known_sizes, check_size]
        for size in self.other_sizes:
            if size not in known_sizes:
                self._transfer_to_leaders(size, known_sizes)
            self._transfer_to_borrowers(size)
        return Tuning(self.trials, self._choices_by_cell(), self.searched)

    def _tune_leaders(self, size: str) -> None:
        """Searches the rate and all settings of the variants that take their rate from no other."""
        searches = {}
        for variant in self.leaders:
            space = self.study.spaces[size, variant]
            start = {RATE: self.config.lrs[0], **space.start}
            searches[variant] = self._new_search(size, variant, start, {RATE: self.config.lrs, **space.values})
        for variant, search in self._advance(size, searches, self.config.equal_trials).items():
            self._choose(size, variant, search.best, _basis(search), edges=_edges(search))

    def _tune_borrowers(self, size: str) -> None:
        """Gives each borrower its lender's choice, and searches there the settings that only the borrower has."""
        # Grids grow for all who search them, so the borrowers must start their searches together.
        may_search = all((size, self.lenders[variant]) in self.choices for variant in self.borrowers)
        searches = {}
        for variant in self.borrowers:
            lent = self.choices.get((size, self.lenders[variant]))
            if lent is None:
                continue
            space = self.study.spaces[size, variant]
            start = {RATE: lent.lr, **space.adopt(lent.settings)}
            own_values = {key: values for key, values in space.values.items() if key not in lent.settings}
            if not own_values:
                self._choose(size, variant, start, "borrowed")
            elif may_search:
                searches[variant] = self._new_search(size, variant, start, own_values)
        for variant, search in self._advance(size, searches, equal_trials=False).items():
            self._choose(size, variant, search.best, "borrowed", edges=_edges(search))

    def _check_rates(self, size: str) -> None:
        """Tries the predicted rate and its two neighbours. If one of those wins, the search follows it."""
        rates = self.config.lrs
        step = (max(rates) / min(rates)) ** (1 / (len(rates) - 1))
        predictions = {variant: self._predict(size, variant, self.tuned_sizes) for variant in self.leaders}
        searches = {}
        predicted_rates = {}
        for variant, point in predictions.items():
            if point is None:
                return
            rate = predicted_rates[variant] = point[RATE]
            neighbours = [round_value(rate / step), rate, round_value(rate * step)]
            searches[variant] = self._new_search(size, variant, point, {RATE: neighbours})
        for variant, search in self._advance(size, searches, self.config.equal_trials).items():
            self._choose(size, variant, search.best, _basis(search), predicted_lr=predicted_rates[variant])

    def _transfer_to_leaders(self, size: str, known_sizes: list[str]) -> None:
        for variant in self.leaders:
            point = self._predict(size, variant, known_sizes)
            if point is not None:
                self._choose(size, variant, point, "fitted")

    def _transfer_to_borrowers(self, size: str) -> None:
        for variant in self.borrowers:
            lent = self.choices.get((size, self.lenders[variant]))
            own = self.choices.get((self.nearest[size], variant))
            if lent is not None and own is not None:
                settings = self.study.spaces[size, variant].adopt(own.settings)
                self._choose(size, variant, {RATE: lent.lr, **settings}, "borrowed")

    def _predict(self, size: str, variant: str, known_sizes: list[str]) -> Point | None:
        """Returns the rate that the known sizes imply, with the nearest tuned size's settings, once all are settled."""
        if any((known, variant) not in self.choices for known in known_sizes):
            return None
        best_by_size = {known: self.choices[known, variant].lr for known in known_sizes}
        rate = transfer_rate(self.study, size, variant, best_by_size, self.config.length_exponent)
        nearest = self.choices[self.nearest[size], variant]
        return {RATE: rate, **self.study.spaces[size, variant].adopt(nearest.settings)}

    def _new_search(self, size: str, variant: str, start: Point, values: Mapping[str, Any]) -> Search:
        # With the rate alone, one diverged seed rules a rate out. Stored studies' identities rest on that rule.
        may_diverge = len(self.config.seeds) // 2 if self.config.settings else 0
        heirs = list(self._heirs(size, variant)) if self.config.settings else []

        def measure(point: Point) -> Score | None:
            losses = []
            for trial in self._trials_of(size, variant, point):
                loss = self.loss_of(trial)
                if loss is None:
                    return None
                losses.append(loss)
            return score_of(losses, may_diverge)

        def allows(point: Point) -> bool:
            return all(self.study.spaces[cell].allows(point) for cell in heirs)

        grids = {key: Grid(listed, self.config.max_extensions) for key, listed in values.items()}
        return Search(grids, start, measure, allows)

    def _heirs(self, size: str, variant: str) -> Iterable[Cell]:
        """Yields the cells that will train with the settings that this one chooses, itself among them."""
        sizes = [size, *(other for other, nearest in self.nearest.items() if nearest == size)]
        variants = [other for other, lender in self.lenders.items() if variant in (other, lender)]
        for trial_size in sizes:
            for branch in self.study.branches[trial_size]:
                yield from ((branch, heir) for heir in variants)

    def _advance(self, size: str, searches: Mapping[str, Search], equal_trials: bool) -> dict[str, Search]:
        """Notes the trials that the searches call for, and returns those searches that have ended with a winner."""
        have_ended = advance(list(searches.values()), [RATE, *self.config.settings], equal_trials)
        calls = [(variant, call) for variant, search in searches.items() for call in search.calls]
        if not self.config.settings:
            calls.sort(key=lambda entry: entry[1].point[RATE])
        for variant, call in calls:
            trials = self._trials_of(size, variant, call.point)
            self.trials += trials
            self.searched += [call.searched] * len(trials)
        return {variant: search for variant, search in searches.items() if have_ended and search.has_winner}

    def _trials_of(self, size: str, variant: str, point: Point) -> list[Run]:
        settings = _without_rate(point)
        return [self.study.trial(size, variant, seed, point[RATE], settings) for seed in self.config.seeds]

    def _choose(self, size: str, variant: str, point: Point, basis: RateBasis, **details: Any) -> None:
        details["settings"] = _without_rate(point)
        # A field that is not set is not stored.
        given = {field: value for field, value in details.items() if value}
        self.choices[size, variant] = ChosenRate(size=size, variant=variant, lr=point[RATE], basis=basis, **given)

    def _choices_by_cell(self) -> dict[Cell, ChosenRate]:
        """Gives all horizons of a size one choice, without which they could not share a trunk."""
        choices = dict(self.choices)
        for (size, variant), choice in self.choices.items():
            for branch in self.study.branches[size]:
                if branch != size:
                    choices[branch, variant] = choice.model_copy(update={"size": branch, "tuned_at": size})
        return {cell: choices[cell] for cell in self.study.cells if cell in choices}


def _without_rate(point: Point) -> Point:
    return {key: value for key, value in point.items() if key != RATE}


def _basis(search: Search) -> RateBasis:
    return "edge" if search.is_on_edge(RATE) else "tuned"


def _edges(search: Search) -> list[str]:
    return [key for key in search.grids if key != RATE and search.is_on_edge(key)]
