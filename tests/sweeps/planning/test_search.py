"""The search alone, on planted surfaces whose optimum is known."""

import collections
import itertools
import math
import random

import pytest

from attnres_jax.records.study import RATE, SPARE
from sweeps.planning.grids import Grid, middle_of
from sweeps.planning.search import CANNOT_WIN, Search, advance, score_of

DECAY = "optimizer.weight_decay"
QUERIES = "optimizer.queries.lr_scale"
# The loss rises by this much one step from the optimum, and a trial's noise is a quarter of it.
RISE = 0.02
NOISE = 0.005


def doubling(count):
    return [0.01 * 2**step for step in range(count)]


def planted(seed, keys, count, coupling):
    """Returns a noisy bowl whose settings interact in pairs, and its optimum in steps of the grid."""
    draw = random.Random(seed)
    optimum = {key: draw.uniform(0, count - 1) for key in keys}

    def loss(point):
        offsets = [math.log2(point[key] / 0.01) - optimum[key] for key in keys]
        squares = sum(offset**2 for offset in offsets)
        products = sum(one * other for one, other in itertools.combinations(offsets, 2))
        noise = random.Random(f"{seed} {point}").gauss(0, NOISE)
        return 2 + RISE * (squares + 2 * coupling * products) + noise

    return loss, optimum


def new_search(values, loss, extensions=3, allows=lambda point: True):
    grids = {key: Grid(listed, extensions) for key, listed in values.items()}
    start = {key: middle_of(listed) for key, listed in values.items()}
    return Search(grids, start, lambda point: score_of([loss(point)], may_diverge=0), allows)


def search_planted(seed, keys, count, coupling):
    """Returns the finished search, and how many steps it ended from the optimum in its worst setting."""
    loss, optimum = planted(seed, keys, count, coupling)
    search = new_search(dict.fromkeys(keys, doubling(count)), loss)
    assert advance([search], keys, equal_trials=False)
    return search, max(abs(math.log2(search.best[key] / 0.01) - optimum[key]) for key in keys)


@pytest.mark.parametrize(("keys", "count"), [((RATE, DECAY, QUERIES), 5), ((RATE, DECAY), 7)])
def test_it_ends_within_a_step_of_the_optimum_with_half_the_trials_of_the_full_grid(keys, count):
    searches, errors = zip(*(search_planted(seed, keys, count, coupling=0.5) for seed in range(200)), strict=True)
    assert sum(error <= 1 for error in errors) >= 0.9 * len(errors)
    assert max(len(search.calls) for search in searches) <= count ** len(keys) / 2


def test_it_ends_on_the_best_point_tried_with_that_points_neighbours_tried():
    keys = (RATE, DECAY, QUERIES)
    for seed in range(50):
        loss, _ = planted(seed, keys, 4, coupling=0.7)
        search, _ = search_planted(seed, keys, 4, coupling=0.7)
        tried = [call.point for call in search.calls]
        assert search.best == min(tried, key=loss)
        for key in keys:
            neighbours = [search.best | {key: search.best[key] * factor} for factor in (0.5, 2)]
            found = [pytest.approx(point, rel=1e-3) in tried for point in neighbours]
            assert sum(found) == (1 if search.is_on_edge(key) else 2)


def test_the_rate_is_searched_again_after_another_setting_has_moved():
    def loss(point):
        # The best rate is 0.02 at the starting decay, and 0.04 at the best one.
        rate = 0.04 if point[DECAY] == 0.01 else 0.02
        return math.log(point[RATE] / rate) ** 2 + (0 if point[DECAY] == 0.01 else 1)

    search = new_search({RATE: doubling(4), DECAY: doubling(3)}, loss)
    advance([search], [RATE, DECAY], equal_trials=False)
    assert search.best == {RATE: 0.04, DECAY: 0.01}
    assert [call.searched for call in search.calls[:9]] == [RATE] * 4 + [DECAY] * 3 + [RATE] * 2


@pytest.mark.parametrize(
    ("values", "grown"),
    [
        ([0.1, 0.3, 0.9], [0.03333, 0.1, 0.3, 0.9, 2.7]),
        ([1.0, 2.0], [0.5, 1.0, 2.0, 4.0]),
        ([1, 2], [1, 2, 4]),
        ([2, 3, 4], [1, 2, 3, 4, 5]),
        ([4, 100], [1, 4, 100, 2500]),
        ([0.0, 0.1], [0.0, 0.1, 0.2]),
        ([-1.0, 0.0], [-2.0, -1.0, 0.0, 1.0]),
        ([1.0, 1e300], [1e-300, 1.0, 1e300]),
    ],
)
def test_a_grid_grows_by_its_last_step_and_keeps_its_kind_of_number(values, grown):
    grid = Grid(values, extensions=1)
    grid.grow(["low", "high"])
    assert repr(grid.values) == repr(grown)


@pytest.mark.parametrize(
    ("values", "best", "is_on_edge"),
    [([0.0, 0.1], 0.0, False), ([1, 2], 1, False), ([1.0, 2.0], 0.25, True), (["a", "b"], "b", False)],
)
def test_only_an_edge_with_something_beyond_it_counts(values, best, is_on_edge):
    search = new_search({"key": values}, lambda point: point["key"] != "b" if best == "b" else point["key"], 2)
    advance([search], ["key"], equal_trials=False)
    assert (search.best["key"], search.is_on_edge("key")) == (best, is_on_edge)


def test_a_value_that_is_not_allowed_is_never_tried_and_leaves_an_edge():
    search = new_search({"b2": [0.9, 0.95]}, lambda point: -point["b2"], allows=lambda point: point["b2"] < 1)
    advance([search], ["b2"], equal_trials=False)
    assert [call.point["b2"] for call in search.calls] == [0.9, 0.95]
    assert search.is_on_edge("b2")


def test_fewer_diverged_seeds_beat_a_lower_loss_and_a_majority_cannot_win():
    clean, risky, lost = ([3, 3, 3], [1, 1, math.inf], [1, math.inf, math.inf])
    assert score_of(clean, 1) < score_of(risky, 1) < score_of(lost, 1) == CANNOT_WIN


def league(seed, variants):
    searches = []
    for number in range(variants):
        keys = (RATE, DECAY, QUERIES)[: 1 + number % 3]
        loss, _ = planted(f"{seed} {number}", keys, 3, coupling=0.5)
        searches.append(new_search(dict.fromkeys(keys, doubling(3)), loss))
    return searches


@pytest.mark.parametrize("seed", range(10))
def test_with_equal_trials_all_end_with_as_many_and_none_ends_worse(seed):
    plain, equal = league(seed, 6), league(seed, 6)
    advance(plain, [RATE, DECAY, QUERIES], equal_trials=False)
    advance(equal, [RATE, DECAY, QUERIES], equal_trials=True)
    assert len({len(search.calls) for search in plain}) > 1
    assert len({len(search.calls) for search in equal}) == 1
    for before, after in zip(plain, equal, strict=True):
        assert after.measure(after.best) <= before.measure(before.best)
        assert after.next_calls() == []
    assert collections.Counter(call.searched for call in equal[0].calls)[SPARE] > 0
