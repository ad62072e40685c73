"""The search alone, on planted surfaces whose optimum is known."""

import collections
import itertools
import math
import random

import pytest

from attnres_jax.records.study import CONFIRM, RATE, SPARE
from sweeps.planning.grids import Grid, middle_of
from sweeps.planning.lr_transfer import fitted_optimum
from sweeps.planning.search import Search, advance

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

    def loss(point, seed_index):
        offsets = [math.log2(point[key] / 0.01) - optimum[key] for key in keys]
        squares = sum(offset**2 for offset in offsets)
        products = sum(one * other for one, other in itertools.combinations(offsets, 2))
        noise = random.Random(f"{seed} {seed_index} {point}").gauss(0, NOISE)
        return 2 + RISE * (squares + 2 * coupling * products) + noise

    return loss, optimum


def new_search(values, loss, extensions=3, allows=lambda point: True):
    grids = {key: Grid(listed, extensions) for key, listed in values.items()}
    start = {key: middle_of(listed) for key, listed in values.items()}
    return Search(grids, start, loss, allows)


def search_planted(seed, keys, count, coupling):
    """Returns the finished search, and how many steps it ended from the optimum in its worst setting."""
    loss, optimum = planted(seed, keys, count, coupling)
    search = new_search(dict.fromkeys(keys, doubling(count)), loss)
    assert advance([search], keys, equal_trials=False)
    return search, max(abs(math.log2(search.best[key] / 0.01) - optimum[key]) for key in keys)


@pytest.mark.parametrize(("keys", "count"), [((RATE, DECAY, QUERIES), 5), ((RATE, DECAY), 7)])
def test_it_ends_within_a_step_of_the_optimum_with_half_the_points_of_the_full_grid(keys, count):
    searches, errors = zip(*(search_planted(seed, keys, count, coupling=0.5) for seed in range(200)), strict=True)
    assert sum(error <= 1 for error in errors) >= 0.9 * len(errors)
    assert max(len(search.tried) for search in searches) <= count ** len(keys) / 2


def test_it_ends_on_the_best_confirmed_point_with_that_points_neighbours_tried():
    keys = (RATE, DECAY, QUERIES)
    for seed in range(50):
        loss, _ = planted(seed, keys, 4, coupling=0.7)
        search, _ = search_planted(seed, keys, 4, coupling=0.7)
        tried = search.tried
        confirmed = [trial.point for trial in search.trials if trial.seed_index == 1]
        assert min(tried, key=lambda point: loss(point, 0)) in confirmed
        assert search.best == min(confirmed, key=lambda point: loss(point, 0) + loss(point, 1))
        for key in keys:
            neighbours = [search.best | {key: search.best[key] * factor} for factor in (0.5, 2)]
            found = [pytest.approx(point, rel=1e-3) in tried for point in neighbours]
            assert sum(found) == (1 if search.is_on_edge(key) else 2)


def test_the_rate_is_searched_again_after_another_setting_has_moved():
    def loss(point, _):
        # The best rate is 0.02 at the starting decay, and 0.04 at the best one.
        rate = 0.04 if point[DECAY] == 0.01 else 0.02
        return math.log(point[RATE] / rate) ** 2 + (0 if point[DECAY] == 0.01 else 1)

    search = new_search({RATE: doubling(4), DECAY: doubling(3)}, loss)
    advance([search], [RATE, DECAY], equal_trials=False)
    assert search.best == {RATE: 0.04, DECAY: 0.01}
    assert [trial.searched for trial in search.trials[:9]] == [RATE] * 4 + [DECAY] * 3 + [RATE] * 2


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
    search = new_search({"key": values}, lambda point, _: point["key"] != "b" if best == "b" else point["key"], 2)
    advance([search], ["key"], equal_trials=False)
    assert (search.best["key"], search.is_on_edge("key")) == (best, is_on_edge)


def test_a_value_that_is_not_allowed_is_never_tried_and_leaves_an_edge():
    search = new_search({"b2": [0.9, 0.95]}, lambda point, _: 1 - point["b2"], allows=lambda point: point["b2"] < 1)
    advance([search], ["b2"], equal_trials=False)
    assert [point["b2"] for point in search.tried] == [0.9, 0.95]
    assert search.is_on_edge("b2")


def search_table(losses_by_rate):
    """Searches rates whose losses are listed by seed. The last of a list holds for all further seeds."""

    def loss(point, seed_index):
        losses = losses_by_rate[point[RATE]]
        return losses[min(seed_index, len(losses) - 1)]

    search = new_search({RATE: list(losses_by_rate)}, loss, extensions=0)
    assert advance([search], [RATE], equal_trials=False)
    return search


def confirmed_rates(search):
    return collections.Counter(trial.point[RATE] for trial in search.trials if trial.searched == CONFIRM)


def test_a_lucky_winner_loses_on_the_further_seed():
    """The first losses are those of Full's trials at 12x16 in `ladder`, and 2.1641 is of a reported run there."""
    search = search_table({0.02: [2.1282], 0.04: [2.0842, 2.10], 0.08: [2.0680, 2.1641], 0.16: [2.2655]})
    assert search.best == {RATE: 0.04}
    assert confirmed_rates(search) == {0.04: 1, 0.08: 1}


def test_a_hard_further_seed_does_not_hand_the_win_to_a_point_that_was_spared_it():
    search = search_table({0.01: [2.1], 0.02: [2.0, 2.5], 0.04: [2.1]})
    assert (search.best, confirmed_rates(search)) == ({RATE: 0.02}, {0.02: 1})


def test_a_winner_beside_a_collapse_must_survive_five_seeds():
    assert confirmed_rates(search_table({0.01: [2.1], 0.02: [2.0], 0.04: [math.inf]})) == {0.02: 4}
    assert confirmed_rates(search_table({0.01: [2.1], 0.02: [2.0], 0.04: [2.1], 0.08: [math.inf]})) == {0.02: 1}
    search = search_table({0.01: [2.1], 0.02: [2.0, 2.0, 2.0, 2.0, math.inf], 0.04: [math.inf]})
    assert (search.best, search.has_winner) == ({RATE: 0.01}, True)


def test_where_every_rate_loses_seeds_the_safest_wins_unless_it_loses_half():
    rare, frequent = [3, 3, math.inf, 3], [1, 1, math.inf, math.inf, 1]
    search = search_table({0.01: rare, 0.02: frequent, 0.04: [math.inf]})
    assert (search.best, search.has_winner) == ({RATE: 0.01}, True)
    assert not search_table({0.01: [1, math.inf], 0.02: [1, math.inf], 0.04: [math.inf]}).has_winner


@pytest.mark.parametrize("seed", range(5))
def test_the_fitted_optimum_is_that_of_a_bowl_whatever_each_seed_adds(seed):
    draw = random.Random(seed)
    best = {RATE: 0.02 * 2 ** draw.uniform(0, 2), DECAY: 0.02 * 2 ** draw.uniform(0, 2)}

    def loss(point, seed_index):
        rate, decay = (math.log2(point[key] / best[key]) for key in best)
        return 2 + RISE * (rate**2 + decay**2 + 0.6 * rate * decay) + 0.1 * seed_index

    search = new_search(dict.fromkeys(best, doubling(5)), loss)
    advance([search], list(best), equal_trials=False)
    assert fitted_optimum(search) == pytest.approx(best, rel=0.01)


def test_a_winner_beside_a_collapse_is_carried_as_it_is():
    assert fitted_optimum(search_table({0.01: [2.3], 0.02: [2.0], 0.04: [math.inf]})) == {RATE: 0.02}


def league(seed, variants):
    searches = []
    for number in range(variants):
        keys = (RATE, DECAY, QUERIES)[: 1 + number % 3]
        loss, _ = planted(f"{seed} {number}", keys, 3, coupling=0.5)
        searches.append(new_search(dict.fromkeys(keys, doubling(3)), loss))
    return searches


@pytest.mark.parametrize("seed", range(10))
def test_with_equal_trials_all_end_with_as_many_and_each_winner_is_confirmed(seed):
    plain, equal = league(seed, 6), league(seed, 6)
    advance(plain, [RATE, DECAY, QUERIES], equal_trials=False)
    advance(equal, [RATE, DECAY, QUERIES], equal_trials=True)
    assert len({len(search.trials) for search in plain}) > 1
    assert len({len(search.trials) for search in equal}) == 1
    for search in equal:
        assert search.next_steps() == search.confirmations() == []
    assert SPARE in {trial.searched for trial in equal[0].trials}
