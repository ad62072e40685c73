"""Choosing learning rates and other settings from trials, which are runs on seeds of their own.

Nothing here trains or keeps state. `tune` looks at the results so far and says which trials they call for and which
choices they settle. The driver trains those trials and asks again, until no new trial comes up.

This file decides who searches what, and who takes over a result. The search itself is in `search.py`.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from attnres_jax.records.run import Outcome
from attnres_jax.records.status import Status
from attnres_jax.records.study import RATE, RETREAT, ChosenRate, RateBasis
from sweeps.planning.expansion import Cell
from sweeps.planning.grids import Grid, log_step, middle_of, round_value
from sweeps.planning.lr_transfer import fitted_optimum, nearest_size, transfer_rate
from sweeps.planning.runs import Run
from sweeps.planning.search import Point, Search, advance
from sweeps.planning.study import Study
from sweeps.planning.study_config import TuningConfig

# Gives a run's validation loss: infinite if it collapsed or diverged, and None if it has no result.
type LossOf = Callable[[Run], float | None]

# Where runs still collapse this many steps lower, the rate is not the cause. They are then reported as they are.
_MOST_RETREATS = 2
_FIRST_FURTHER_SEED = 1000


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Where tuning stands."""

    trials: list[Run]
    """Every trial that the results so far call for, finished or not."""

    choices: dict[Cell, ChosenRate]
    """The choices that are settled, in the order of the study's cells."""

    searched: list[str] = dataclasses.field(default_factory=list)
    """For each of `trials`, what `PlannedRun.searched` says."""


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
    """Returns what a `LossOf` gives for a run that ended like this."""
    if outcome is None or not outcome.is_done:
        return None
    return outcome.val_loss if outcome.status == Status.FINISHED else math.inf


def fewest_trials(study: Study) -> list[Run]:
    """Returns the trials of a search in which no grid grows, and the starting values win by a wide margin."""
    if study.config.tuning is None:
        return []
    config = study.config.tuning.model_copy(update={"max_extensions": 0})
    middle_rate: Any = middle_of(config.lrs)

    def loss_of(trial: Run) -> float:
        start = study.spaces[trial.config.size_name, trial.config.variant].start
        moves = sum(trial.tuned[key] != value for key, value in start.items())
        return moves + abs(math.log(trial.config.optimizer.lr) - math.log(middle_rate))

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

        self.rate_step = math.exp(log_step(config.lrs))

        self.trials: list[Run] = []
        self.searched: list[str] = []
        self.choices: dict[Cell, ChosenRate] = {}
        # The searches that have ended with a winner.
        self.searches: dict[Cell, Search] = {}
        self._optima: dict[Cell, Point] = {}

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
        for size, variant in itertools.product(self.study.branches, self.leaders):
            self._retreat(size, variant)
        return Tuning(self.trials, self._choices_by_cell(), self.searched)

    def _tune_leaders(self, size: str) -> None:
        """Searches the rate and all settings of the variants that take their rate from no other."""
        searches = {}
        for variant in self.leaders:
            space = self.study.spaces[size, variant]
            start = {RATE: min(self.config.lrs), **space.start}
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
            taken = self._lent_to(size, variant, lent.settings)
            start = {RATE: lent.lr, **space.adopt(taken)}
            own_values = {key: values for key, values in space.values.items() if key not in taken}
            if not own_values:
                self._choose(size, variant, start, "borrowed")
            elif may_search:
                searches[variant] = self._new_search(size, variant, start, own_values)
        for variant, search in self._advance(size, searches, equal_trials=False).items():
            self._choose(size, variant, search.best, "borrowed", edges=_edges(search))

    def _check_rates(self, size: str) -> None:
        """Tries the predicted rate and its two neighbours. If one of those wins, the search follows it."""
        predictions = {variant: self._predict(size, variant, self.tuned_sizes) for variant in self.leaders}
        searches = {}
        predicted_rates = {}
        for variant, point in predictions.items():
            if point is None:
                return
            rate = predicted_rates[variant] = point[RATE]
            neighbours = [round_value(rate / self.rate_step), rate, round_value(rate * self.rate_step)]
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
            if lent is not None and (self.nearest[size], variant) in self.choices:
                own = self._optimum(self.nearest[size], variant)
                settings = self.study.spaces[size, variant].adopt(own | self._lent_to(size, variant, lent.settings))
                self._choose(size, variant, {RATE: lent.lr, **settings}, "borrowed")

    def _predict(self, size: str, variant: str, known_sizes: list[str]) -> Point | None:
        """Returns the rate that the known sizes imply, with the nearest tuned size's settings, once all are settled."""
        guide = self.lenders[self.study.config.baseline_name]
        if any(cell not in self.choices for cell in itertools.product(known_sizes, (variant, guide))):
            return None
        own_rates = {known: self._optimum(known, variant)[RATE] for known in known_sizes}
        guide_rates = {known: self._optimum(known, guide)[RATE] for known in known_sizes}
        settings = self.study.spaces[size, variant].adopt(self._optimum(self.nearest[size], variant))
        return {RATE: transfer_rate(self.study, size, own_rates, guide_rates), **settings}

    def _optimum(self, size: str, variant: str) -> Point:
        """Returns what a settled cell carries to other sizes. A borrower that searched nothing has nothing."""
        cell = (size, variant)
        if cell not in self._optima:
            self._optima[cell] = fitted_optimum(self.searches[cell]) if cell in self.searches else {}
        return self._optima[cell]

    def _retreat(self, size: str, variant: str) -> None:
        """Lowers the rate of all seeds by a step while any reported run collapses at it. Borrowers follow.

        Only the collapse counts, and never a reported loss. The run becomes a trial, so the report still names it.
        """
        for _ in range(_MOST_RETREATS):
            choice = self.choices.get((size, variant))
            if choice is None:
                return
            places = itertools.product(self.study.branches[size], self.study.config.seeds)
            runs = [self.study.run(branch, variant, seed, choice.lr, choice.settings) for branch, seed in places]
            collapsed = [run for run in runs if self.loss_of(run) == math.inf]
            if not collapsed:
                return
            self.trials += collapsed
            self.searched += [RETREAT] * len(collapsed)
            lower = {"lr": round_value(choice.lr / self.rate_step)}
            for heir, lender in self.lenders.items():
                if lender == variant and (size, heir) in self.choices:
                    self.choices[size, heir] = self.choices[size, heir].model_copy(update=lower)

    def _lent_to(self, size: str, variant: str, settings: Mapping[str, Any]) -> Point:
        """Returns those of its lender's settings that a variant takes. A key on another grid is another setting."""
        own = self.study.spaces[size, variant].values
        lenders = self.study.spaces[size, self.lenders[variant]].values
        return {key: value for key, value in settings.items() if key in own and own[key] == lenders.get(key)}

    def _new_search(self, size: str, variant: str, start: Point, values: Mapping[str, Any]) -> Search:
        heirs = list(self._heirs(size, variant))

        def measure(point: Point, seed_index: int) -> float | None:
            return self.loss_of(self._trial(size, variant, point, seed_index))

        def allows(point: Point) -> bool:
            return all(
                self.study.spaces[branch, heir].allows(point if heir == variant else self._lent_to(branch, heir, point))
                for branch, heir in heirs
            )

        grids = {key: Grid(listed, self.config.max_extensions) for key, listed in values.items()}
        return Search(grids, start, measure, allows, seeds=len(self.config.seeds))

    def _heirs(self, size: str, variant: str) -> Iterable[Cell]:
        """Yields the cells that will train with the settings that this one chooses, itself among them."""
        sizes = [size, *(other for other, nearest in self.nearest.items() if nearest == size)]
        variants = [other for other, lender in self.lenders.items() if variant in (other, lender)]
        for trial_size in sizes:
            for branch in self.study.branches[trial_size]:
                yield from ((branch, heir) for heir in variants)

    def _advance(self, size: str, searches: Mapping[str, Search], equal_trials: bool) -> dict[str, Search]:
        """Notes the trials that the searches call for, and returns those searches that have ended with a winner."""
        have_ended = advance(list(searches.values()), [RATE, *self.study.tuned_keys], equal_trials)
        for variant, search in searches.items():
            self.trials += [self._trial(size, variant, trial.point, trial.seed_index) for trial in search.trials]
            self.searched += [trial.searched for trial in search.trials]
        ended = {variant: search for variant, search in searches.items() if have_ended and search.has_winner}
        self.searches |= {(size, variant): search for variant, search in ended.items()}
        return ended

    def _trial(self, size: str, variant: str, point: Point, seed_index: int) -> Run:
        """The seeds are those of `tuning.seeds`, and then the next that the study does not use."""
        taken = {*self.config.seeds, *self.study.config.seeds}
        further = (seed for seed in itertools.count(_FIRST_FURTHER_SEED) if seed not in taken)
        seed = next(itertools.islice(itertools.chain(self.config.seeds, further), seed_index, None))
        return self.study.trial(size, variant, seed, point[RATE], _without_rate(point))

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
