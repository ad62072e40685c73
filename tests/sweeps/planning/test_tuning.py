import collections
import math
from pathlib import Path

import pytest

from tests.support.helpers import read_json
from tests.support.marks import slow_except
from tests.sweeps.planning import support
from tests.sweeps.planning.support import BASE, SIZES, make_study

# What the code of the first release gave for `random_released_case`. Never remake it.
RELEASED = read_json(Path(__file__).with_name("released_choices.json"))


def settle(loss, variants=("prenorm", "block"), base=BASE, **tuning):
    tuning = {"lrs": [0.01, 0.02, 0.04], **tuning}
    study = make_study(base=base, sizes=SIZES, variants=list(variants), tuning=tuning)
    return study, support.settle(study, loss)


def bowl(best):
    return lambda run: 2 + math.log(run.config.optimizer.lr / best(run)) ** 2


def by_variant(run):
    return {"prenorm": 0.02, "block": 0.08, "full": 0.005}[run.config.variant]


def test_the_papers_protocol_tunes_the_baseline_alone_on_seeds_of_its_own():
    _, found = settle(bowl(by_variant), protocol="baseline")
    assert {(run.config.variant, run.config.seed) for run in found.trials} == {("prenorm", 1000)}
    assert len(found.trials) == 9
    assert {choice.lr for choice in found.choices.values()} == {0.02}


def test_equal_budgets_stay_equal_when_the_grid_grows():
    _, found = settle(bowl(by_variant), protocol="equal")
    assert [found.choices["w8", name].lr for name in ("prenorm", "block")] == [0.02, 0.08]
    assert {choice.basis for choice in found.choices.values()} == {"tuned"}
    assert collections.Counter(run.config.variant for run in found.trials) == {"prenorm": 15, "block": 15}


def test_a_variant_can_borrow_another_ones_rate():
    _, found = settle(bowl(by_variant), ("prenorm", "block", "full"), protocol="equal", borrow={"full": "block"})
    assert found.choices["w16", "full"].lr == 0.08
    assert "full" not in {run.config.variant for run in found.trials}


def test_a_best_rate_still_on_the_edge_is_marked():
    _, found = settle(bowl(lambda run: 1e-6), protocol="baseline", max_extensions=2)
    assert (found.choices["w8", "prenorm"].lr, found.choices["w8", "prenorm"].basis) == (0.0025, "edge")


def test_the_grid_grows_downward_from_divergence():
    def loss(run):
        return math.inf if run.config.optimizer.lr > 0.006 else bowl(lambda run: 0.005)(run)

    assert settle(loss, protocol="baseline")[1].choices["w8", "block"].lr == 0.005


@pytest.mark.parametrize("outcome", [math.inf, None])
def test_no_rate_is_chosen_from_diverged_or_failed_trials(outcome):
    assert settle(lambda run: outcome, protocol="baseline")[1].choices == {}


def test_the_rate_is_carried_to_untuned_sizes_by_a_power_law():
    best = bowl(lambda run: {8: 0.04, 16: 0.02}[run.config.model.width])
    study, found = settle(best, protocol="baseline", sizes=["w8", "w16"])
    small, medium, large = (study.cells[size, "prenorm"].account.params for size in SIZES)
    expected = 0.02 * 0.5 ** (math.log(large / medium) / math.log(medium / small))
    assert found.choices["w32", "block"].lr == pytest.approx(expected, rel=1e-3)
    assert found.choices["w32", "prenorm"].basis == "fitted"


@pytest.mark.parametrize("seed", slow_except(range(8), range(len(RELEASED))))
def test_the_released_keys_choose_as_the_release_did(seed):
    assert support.random_released_case(seed) == RELEASED[seed]


def test_with_base_width_the_rate_follows_the_nearest_size_and_falls_with_the_length():
    base = BASE | {"train": {"batch": 8, "tokens_per_param": 2}, "optimizer": {"base_width": 8}}
    best = bowl(lambda run: {8: 0.04, 16: 0.02}[run.config.model.width])
    for sizes, nearest, rate in ((["w8", "w16"], "w16", 0.02), (["w8"], "w8", 0.04)):
        study, found = settle(best, ["prenorm"], base, protocol="baseline", sizes=sizes, length_exponent=0.3)
        longer = study.cells["w32", "prenorm"].account.tokens / study.cells[nearest, "prenorm"].account.tokens
        assert longer > 3
        assert found.choices["w32", "prenorm"].lr == pytest.approx(rate * longer**-0.3, rel=1e-3)


def test_without_base_width_the_length_is_taken_out_before_the_law_is_fitted():
    """The planted rate is 0.02 at the first size, and goes as tokens^-0.5 alone."""
    steps = {"w8": 10, "w16": 40, "w32": 10}
    sizes = {name: SIZES[name] | {"train": {"steps": count}} for name, count in steps.items()}
    tuning = {"protocol": "baseline", "lrs": [0.01, 0.02, 0.04], "sizes": ["w8", "w16"], "length_exponent": 0.5}
    study = make_study(sizes=sizes, variants=["prenorm"], tuning=tuning)
    found = support.settle(study, bowl(lambda run: 0.02 * (run.account.steps / 10) ** -0.5))
    assert [choice.lr for choice in found.choices.values()] == [0.02, 0.01, 0.02]


@pytest.mark.parametrize(("truth", "trials"), [(0.02, 3), (0.005, 5)])
def test_the_check_keeps_a_right_prediction_and_corrects_a_wrong_one(truth, trials):
    sizes = SIZES | {"w64": {"model": {"width": 64}}}
    tuning = {"protocol": "baseline", "lrs": [0.01, 0.02, 0.04], "sizes": ["w8"], "length_exponent": 0}
    base = BASE | {"optimizer": {"base_width": 8}}
    study = make_study(base=base, sizes=sizes, tuning=tuning | {"check_size": "w32"})
    best = bowl(lambda run: {8: 0.02, 32: truth}[run.config.model.width])

    found = support.settle(study, best)
    checked = found.choices["w32", "prenorm"]
    assert (checked.lr, checked.predicted_lr, checked.basis) == (truth, 0.02, "tuned")
    assert sum(trial.config.size == "w32" for trial in found.trials) == trials
    assert found.choices["w64", "block"].lr == truth

    waiting = support.settle(study, lambda run: best(run) if run.config.size == "w8" else None)
    assert {size for size, _ in waiting.choices} == {"w8"}
