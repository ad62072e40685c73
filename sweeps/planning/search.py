"""The search for the best values of several settings, one setting at a time.

Each variant first tries the whole grid of each setting in turn, and keeps the best value for the next. It then goes
back to the first setting, and steps to better neighbours until it has tried every neighbour of the best point. Where
two settings trade against each other, such as the rate and the weight decay, that can stall on the floor of a slanted
valley. So it last tries a few steps in two settings at once. The cost stays near the sum of the grids' lengths.

The lowest of many noisy losses is biased low. So the winner and its close rivals are then trained on a
further seed, and a winner near a rate at which a trial collapsed on several.

The variants of one size search in rounds, and a round begins when the one before has all its results. So what is
tried depends on the losses alone, and never on the order in which they arrive.
"""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from attnres_jax.records.study import CONFIRM, RATE, SPARE
from sweeps.planning.grids import SIDES, Grid, Side, round_value

# A value for each tuned setting, by dotted key. The learning rate is among them.
type Point = dict[str, Any]


# A rival is close if its loss is within this share of the lowest, which is the size of the effects that studies seek.
_CLOSE = 0.01
_MOST_CONTENDERS = 3
# A point at which half of all seeds collapse survives this many in 3% of searches.
_SEEDS_OF_AN_UNSTABLE_WINNER = 5
# For each other setting: two neighbours and a valley, and as many again in case one of them wins.
_TRIALS_AFTER_A_MOVE = 6


class Score(NamedTuple):
    """How good a point is. Lower is better, so a point is never chosen for the seeds that happened to survive."""

    collapsed: float
    """The share of its trials that collapsed or diverged. From a half up it is infinite, and the point cannot win."""

    is_unconfirmed: bool
    """Whether it lacks the further seed. Seeds differ more than points do, so only losses on the same ones compare."""

    loss: float


class Trial(NamedTuple):
    """One run that a search calls for."""

    point: Point

    seed_index: int
    """Every point is trained on the first `Search.seeds` seeds. Those beyond confirm it."""

    searched: str
    """The key that was being searched, `CONFIRM` or `SPARE`."""


@dataclasses.dataclass
class Search:
    """The search of one variant at one size."""

    grids: dict[str, Grid]
    """The settings to search, in their order."""

    best: Point
    """The best point so far. At first it is the starting point, which may hold values that are not searched."""

    measure: Callable[[Point, int], float | None]
    """Gives the loss of a point at a seed's index: infinite if it collapsed or diverged, and None while it has none."""

    allows: Callable[[Point], bool]
    """Tells whether a point can be trained. A value beyond the listed ones, or a combination, may be invalid."""

    seeds: int = 1
    """On how many seeds every point is trained."""

    trials: list[Trial] = dataclasses.field(default_factory=list)
    """Every trial that has been called for, in that order."""

    _points: dict[tuple[Any, ...], Point] = dataclasses.field(default_factory=dict)
    _losses: dict[tuple[Any, ...], list[float]] = dataclasses.field(default_factory=dict)

    @property
    def tried(self) -> list[Point]:
        """The points that have results."""
        return list(self._points.values())

    @property
    def has_winner(self) -> bool:
        """Whether the best point may be chosen."""
        return self._can_win(self.best)

    def losses(self, point: Point) -> list[float]:
        """Returns a point's losses in the order of the seeds. It has none unless it was tried."""
        return self._losses.get(_values(point), [])

    def is_on_edge(self, key: str) -> bool:
        """Tells whether a better value of `key` may lie beyond the best one, where nothing has been tried."""
        grid = self.grids[key]
        if not grid.is_numeric:
            return False
        open_edges = grid.open_edges(self.best[key])
        for side in SIDES:
            has_further_values = side in open_edges or bool(grid.beyond(self.best[key], side))
            if has_further_values and self._neighbour(key, side) is None:
                return True
        return False

    def attempt(self, trials: Sequence[Trial]) -> bool:
        """Calls for new trials, and moves to the best point. Returns False while any of them has no result."""
        self.trials += trials
        losses = [loss for trial in trials if (loss := self.measure(trial.point, trial.seed_index)) is not None]
        if len(losses) < len(trials):
            return False
        for trial, loss in zip(trials, losses, strict=True):
            self._points[_values(trial.point)] = trial.point
            self._losses.setdefault(_values(trial.point), []).append(loss)
        # Of equal scores the first wins, so the search moves only for a gain.
        self.best = min([self.best, *self.tried], key=self._score)
        if not self.has_winner:
            # From the lowest rate the grid grows downward.
            self.best = min(self.tried, key=lambda point: point.get(RATE, 0), default=self.best)
        return True

    def try_grid(self, key: str) -> bool:
        """Tries every value of one setting at the best values of the others. Returns as `attempt` does."""
        return self.attempt(self._first_trials(self._line(key), key))

    def next_steps(self) -> list[Trial]:
        """Returns the trials of the points around the best one that are still untried."""
        return self._untried_neighbours() or self._untried_valleys()

    def confirmations(self) -> list[Trial]:
        """Returns the trials on further seeds that the best point needs before it can be chosen."""
        trials = [trial for point in self._contenders() for trial in self._trials_up_to(self.seeds + 1, point, CONFIRM)]
        if not trials and self.has_winner and self._is_unstable():
            return self._trials_up_to(_SEEDS_OF_AN_UNSTABLE_WINNER, self.best, CONFIRM)
        return trials

    def spare_points(self, count: int) -> list[Trial]:
        """Returns up to `count` trials of further points.

        First come the other steps in two settings at once, then the rest of the rates at the best settings, and
        then rates between those.
        """
        count //= self.seeds
        if count == 0 or not self.has_winner:
            return []
        points = [point for _, _, point in self._diagonals()] + self._line(RATE)
        untried = [point for point in points if not self.losses(point)]
        # A new best point needs its own neighbours. Without trials left for them, this search would overtake the
        # others, which would catch up and overtake it in turn.
        may_move = count > _TRIALS_AFTER_A_MOVE * (len(self.grids) - 1)
        return self._first_trials(untried[:count] or self._finer_rate(may_move), SPARE)

    def spare_seeds(self, count: int) -> list[Trial]:
        """Returns up to `count` trials on further seeds, for the best of the points that have had the fewest."""
        points = sorted(self._ranked(), key=lambda point: len(self.losses(point)))
        return [Trial(point, len(self.losses(point)), SPARE) for point in points[:count]]

    def _first_trials(self, points: Sequence[Point], searched: str) -> list[Trial]:
        return [trial for point in points for trial in self._trials_up_to(self.seeds, point, searched)]

    def _trials_up_to(self, seeds: int, point: Point, searched: str) -> list[Trial]:
        return [Trial(point, index, searched) for index in range(len(self.losses(point)), seeds)]

    def _ranked(self) -> list[Point]:
        """Returns the points that can win, the best first, by their loss on the seeds that all of them share."""
        points = [point for point in self.tried if self._can_win(point)]
        return sorted(points, key=lambda point: (self._score(point).collapsed, self._mean_loss(point, self.seeds)))

    def _contenders(self) -> list[Point]:
        """Returns the leader and its close rivals."""
        leading = self._ranked()[:_MOST_CONTENDERS]
        losses = [self._mean_loss(point, self.seeds) for point in leading]
        return [point for point, loss in zip(leading, losses, strict=True) if loss <= (1 + _CLOSE) * losses[0]]

    def _is_unstable(self) -> bool:
        """Tells whether any trial has collapsed at the rate next above the best one, or at a lower one."""
        rate = self.best.get(RATE, 0)
        higher = self.grids[RATE].beyond(rate, "high") if RATE in self.grids else []
        limit = min(higher, default=rate)
        return any(math.inf in self.losses(point) for point in self.tried if point.get(RATE, 0) <= limit)

    def _untried_neighbours(self) -> list[Trial]:
        """Returns the best point's untried neighbours in the first setting that has any. A grid may grow for them."""
        for key, grid in self.grids.items():
            edges = grid.open_edges(self.best[key])
            if edges and grid.extensions_left:
                grid.grow(edges)
            trials = self._first_trials(self._neighbours(key), key)
            if trials:
                return trials
        return []

    def _untried_valleys(self) -> list[Trial]:
        """In a slanted valley, the better neighbours in two settings together point along its floor."""
        most_promising: dict[tuple[str, str], Point] = {}
        for first, second, point in self._diagonals():
            if self.grids[first].is_numeric and self.grids[second].is_numeric:
                most_promising.setdefault((first, second), point)
        # One for each setting besides the first keeps the cost a sum.
        steps = list(most_promising.items())[: len(self.grids) - 1]
        return [trial for (_, second), point in steps for trial in self._first_trials([point], second)]

    def _score(self, point: Point) -> Score:
        losses = self.losses(point)
        collapsed = losses.count(math.inf)
        if 2 * collapsed >= len(losses):
            return Score(collapsed=math.inf, is_unconfirmed=True, loss=math.inf)
        return Score(collapsed / len(losses), len(losses) == self.seeds, self._mean_loss(point, self.seeds + 1))

    def _can_win(self, point: Point) -> bool:
        return math.isfinite(self._score(point).collapsed)

    def _mean_loss(self, point: Point, seeds: int) -> float:
        """Returns the mean over those of the first `seeds` seeds that have a loss."""
        finite = [loss for loss in self.losses(point)[:seeds] if math.isfinite(loss)]
        return statistics.fmean(finite) if finite else math.inf

    def _line(self, key: str) -> list[Point]:
        points = [self.best | {key: value} for value in self.grids[key].values]
        return [point for point in points if self.allows(point)]

    def _neighbour(self, key: str, side: Side) -> Point | None:
        points = (self.best | {key: value} for value in self.grids[key].beyond(self.best[key], side))
        return next((point for point in points if self.allows(point)), None)

    def _neighbours(self, key: str) -> list[Point]:
        """Returns the next value on each side. Values without an order are all neighbours of each other."""
        if not self.grids[key].is_numeric:
            return [point for point in self._line(key) if point != self.best]
        neighbours = [self._neighbour(key, side) for side in SIDES]
        return [point for point in neighbours if point is not None]

    def _diagonals(self) -> list[tuple[str, str, Point]]:
        """Returns each step to neighbours in two keys at once. Those whose single steps cost least come first."""
        ranked = []
        for first, second in itertools.combinations(self.grids, 2):
            for one, other in itertools.product(self._neighbours(first), self._neighbours(second)):
                point = one | {second: other[second]}
                cost = self._mean_loss(one, self.seeds) + self._mean_loss(other, self.seeds)
                if self.allows(point):
                    ranked.append((cost, first, second, point))
        ranked.sort(key=lambda entry: entry[0])
        return [(first, second, point) for _, first, second, point in ranked]

    def _finer_rate(self, may_move: bool) -> list[Point]:
        """Adds a rate in the middle of a wide gap near the best rate. Unless `may_move`, not in one right beside it."""
        grid = self.grids[RATE]
        best_rate = self.best[RATE]
        ranked = []
        for low, high in itertools.pairwise(grid.values):
            middle = round_value(math.sqrt(low) * math.sqrt(high))
            if low < middle < high:
                width = math.log(high / low)
                distance = abs(math.log(middle / best_rate))
                is_avoided = not may_move and best_rate in (low, high)
                ranked.append((is_avoided, round(distance / width**2, 2), middle))
        if not ranked:
            return []
        _, _, rate = min(ranked)
        grid.insert(rate)
        return [self.best | {RATE: rate}]


def _values(point: Point) -> tuple[Any, ...]:
    """All points of a search have their keys in one order, so their values tell them apart."""
    return tuple(point.values())


def advance(searches: Sequence[Search], keys: Sequence[str], equal_trials: bool) -> bool:
    """Takes the searches of one size as far as the results allow, and tells whether they have ended.

    Args:
        searches: One new search for each variant.
        keys: All settings, in the order in which they are searched.
        equal_trials: Whether those with fewer trials go on until they have as many as the one with most.
    """
    for key in keys:
        if not _try_growing_grid([search for search in searches if key in search.grids], key):
            return False
    is_confirming = False
    while True:
        wanted = [search.next_steps() or (search.confirmations() if is_confirming else []) for search in searches]
        if equal_trials and not any(wanted):
            # A new point might need confirming in its turn, so the last spare trials go to further seeds.
            spare = Search.spare_seeds if is_confirming else Search.spare_points
            most = max((len(search.trials) for search in searches), default=0)
            wanted = [spare(search, most - len(search.trials)) for search in searches]
        if not any(wanted):
            if is_confirming:
                return True
            is_confirming = True
            continue
        have_results = [search.attempt(trials) for search, trials in zip(searches, wanted, strict=True)]
        if not all(have_results):
            return False


def _try_growing_grid(searches: Sequence[Search], key: str) -> bool:
    """Tries one setting's grid. While anyone's best is on an edge it grows for all, so that efforts stay equal."""
    while True:
        have_results = [search.try_grid(key) for search in searches]
        if not all(have_results):
            return False
        growing = [search for search in searches if search.grids[key].is_numeric and search.grids[key].extensions_left]
        edges = {side for search in growing for side in search.grids[key].open_edges(search.best[key])}
        if not edges:
            return True
        for search in growing:
            search.grids[key].grow([side for side in SIDES if side in edges])
