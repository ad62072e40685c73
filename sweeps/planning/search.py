"""The search for the best values of several settings, one setting at a time.

Each variant first tries the whole grid of each setting in turn, and keeps the best value for the next. It then goes
back to the first setting, and steps to better neighbours until it has tried every neighbour of the best point. Where
two settings trade against each other, such as the rate and the weight decay, that can stall on the floor of a slanted
valley. So it last tries a few steps in two settings at once. The cost stays near the sum of the grids' lengths.

The variants of one size search in rounds, and a round begins when the one before has all its results. So what is
tried depends on the losses alone, and never on the order in which they arrive.
"""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from attnres_jax.records.study import RATE, SPARE
from sweeps.planning.grids import SIDES, Grid, Side, round_value

# A value for each tuned setting, by dotted key. The learning rate is among them.
type Point = dict[str, Any]


class Score(NamedTuple):
    """How good a point is. Lower is better, so a point is never chosen for the seeds that happened to survive."""

    diverged: float
    """The number of seeds that diverged."""

    loss: float
    """The mean loss of the others."""


CANNOT_WIN = Score(diverged=math.inf, loss=math.inf)
# For each other setting: two neighbours and a valley, and as many again in case one of them wins.
_TRIALS_AFTER_A_MOVE = 6


def score_of(losses: Sequence[float], may_diverge: int) -> Score:
    """Scores the losses of one point's seeds, of which at most `may_diverge` may be infinite."""
    finite = [loss for loss in losses if math.isfinite(loss)]
    diverged = len(losses) - len(finite)
    return CANNOT_WIN if diverged > may_diverge else Score(diverged, statistics.fmean(finite))


class Call(NamedTuple):
    """A point that a search wants tried."""

    point: Point
    """The values to try."""

    searched: str
    """The key that was being searched, or `SPARE`."""


@dataclasses.dataclass
class Search:
    """The search of one variant at one size."""

    grids: dict[str, Grid]
    """The settings to search, in their order."""

    best: Point
    """The best point so far. At first it is the starting point, which may hold values that are not searched."""

    measure: Callable[[Point], Score | None]
    """Scores a point, or returns None while one of its trials has no result."""

    allows: Callable[[Point], bool]
    """Tells whether a point can be trained. A value beyond the listed ones, or a combination, may be invalid."""

    _calls: dict[tuple[Any, ...], Call] = dataclasses.field(default_factory=dict)
    _scores: dict[tuple[Any, ...], Score] = dataclasses.field(default_factory=dict)

    @property
    def calls(self) -> list[Call]:
        """Every point that has been called for, in that order."""
        return list(self._calls.values())

    @property
    def has_winner(self) -> bool:
        """Whether the best point may be chosen."""
        return self._score(self.best) != CANNOT_WIN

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

    def attempt(self, calls: Sequence[Call]) -> bool:
        """Calls for the points, and moves to the best. Returns False while any of them has no result."""
        for call in calls:
            self._calls.setdefault(_values(call.point), call)
        for call in calls:
            score = self.measure(call.point)
            if score is None:
                return False
            self._scores[_values(call.point)] = score
        # Of equal scores the first wins, so the search moves only for a gain, and comes to an end.
        self.best = min([self.best, *(call.point for call in calls)], key=self._score)
        return True

    def try_grid(self, key: str) -> bool:
        """Tries every value of one setting at the best values of the others. Returns as `attempt` does."""
        line = self._line(key)
        if key == RATE and line:
            # Equal scores go to the lowest rate, so the grid grows downward when everything diverged.
            self.best = line[0]
        return self.attempt([Call(point, key) for point in line])

    def next_calls(self) -> list[Call]:
        """Returns what must be tried before the best point can be chosen."""
        return self._untried_neighbours() or self._untried_valleys()

    def spare_calls(self, count: int) -> list[Call]:
        """Returns up to `count` further points that are worth a trial.

        First come the other steps in two settings at once, then the rest of the rates at the best settings, and
        then rates between those.
        """
        if count == 0 or not self.has_winner:
            return []
        points = [point for _, _, point in self._diagonals()] + self._line(RATE)
        untried = [point for point in points if _values(point) not in self._calls]
        # A new best point needs its own neighbours. Without trials left for them, this search would overtake the
        # others, which would catch up and overtake it in turn.
        may_move = count > _TRIALS_AFTER_A_MOVE * (len(self.grids) - 1)
        return [Call(point, SPARE) for point in untried[:count] or self._finer_rate(may_move)]

    def _untried_neighbours(self) -> list[Call]:
        """Returns the best point's untried neighbours in the first setting that has any. A grid may grow for them."""
        for key, grid in self.grids.items():
            edges = grid.open_edges(self.best[key])
            if edges and grid.extensions_left:
                grid.grow(edges)
            untried = [point for point in self._neighbours(key) if _values(point) not in self._calls]
            if untried:
                return [Call(point, key) for point in untried]
        return []

    def _untried_valleys(self) -> list[Call]:
        """In a slanted valley, the better neighbours in two settings together point along its floor."""
        most_promising: dict[tuple[str, str], Point] = {}
        for first, second, point in self._diagonals():
            if self.grids[first].is_numeric and self.grids[second].is_numeric:
                most_promising.setdefault((first, second), point)
        calls = [Call(point, second) for (_, second), point in most_promising.items()]
        # One for each setting besides the first keeps the cost a sum.
        return [call for call in calls[: len(self.grids) - 1] if _values(call.point) not in self._calls]

    def _score(self, point: Point) -> Score:
        return self._scores.get(_values(point), CANNOT_WIN)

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
                cost = self._score(one).loss + self._score(other).loss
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
    while True:
        wanted = [search.next_calls() for search in searches]
        if equal_trials and not any(wanted):
            counts = [len(search.calls) for search in searches]
            most = max(counts)
            wanted = [search.spare_calls(most - count) for search, count in zip(searches, counts, strict=True)]
        if not any(wanted):
            return True
        have_results = [search.attempt(calls) for search, calls in zip(searches, wanted, strict=True)]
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
