import collections
import math

import pytest

from sweeps.planning.layering import Document
from sweeps.planning.study import load_study
from sweeps.planning.tuning import tune
from tests.support.helpers import MICRO

SIZES = {f"w{width}": {"model": {"width": width}} for width in (8, 16, 32)}


def settle(tmp_path, loss, variants=("prenorm", "block"), **tuning):
    """Plays the driver, with `loss` in place of training."""
    values = {
        "base": MICRO,
        "sizes": SIZES,
        "variants": list(variants),
        "tuning": {"lrs": [0.01, 0.02, 0.04], **tuning},
    }
    study, results = load_study(Document("study", values, tmp_path), []), {}
    while True:
        found = tune(study, lambda run: results.get(run.identity))
        new = {run.identity: loss(run) for run in found.trials if run.identity not in results}
        if not new:
            return study, found
        results.update(new)


def bowl(best):
    return lambda run: 2 + math.log(run.config.optimizer.lr / best(run)) ** 2


def by_variant(run):
    return {"prenorm": 0.02, "block": 0.08, "full": 0.005}[run.config.variant]


def test_the_papers_protocol_tunes_the_baseline_alone_on_seeds_of_its_own(tmp_path):
    _, found = settle(tmp_path, bowl(by_variant), protocol="baseline")
    assert {(run.config.variant, run.config.seed) for run in found.trials} == {("prenorm", 1000)}
    assert len(found.trials) == 9
    assert {choice.lr for choice in found.choices.values()} == {0.02}


def test_equal_budgets_stay_equal_when_the_grid_grows(tmp_path):
    _, found = settle(tmp_path, bowl(by_variant), protocol="equal")
    assert [found.choices["w8", name].lr for name in ("prenorm", "block")] == [0.02, 0.08]
    assert {choice.basis for choice in found.choices.values()} == {"tuned"}
    assert collections.Counter(run.config.variant for run in found.trials) == {"prenorm": 15, "block": 15}


def test_a_variant_can_borrow_another_ones_rate(tmp_path):
    _, found = settle(
        tmp_path, bowl(by_variant), ("prenorm", "block", "full"), protocol="equal", borrow={"full": "block"}
    )
    assert found.choices["w16", "full"].lr == 0.08
    assert "full" not in {run.config.variant for run in found.trials}


def test_a_best_rate_still_on_the_edge_is_marked(tmp_path):
    _, found = settle(tmp_path, bowl(lambda run: 1e-6), protocol="baseline", max_extensions=2)
    assert (found.choices["w8", "prenorm"].lr, found.choices["w8", "prenorm"].basis) == (0.0025, "edge")


def test_the_grid_grows_downward_from_divergence(tmp_path):
    def loss(run):
        return math.inf if run.config.optimizer.lr > 0.006 else bowl(lambda run: 0.005)(run)

    assert settle(tmp_path, loss, protocol="baseline")[1].choices["w8", "block"].lr == 0.005


@pytest.mark.parametrize("outcome", [math.inf, None])
def test_no_rate_is_chosen_from_diverged_or_failed_trials(tmp_path, outcome):
    assert settle(tmp_path, lambda run: outcome, protocol="baseline")[1].choices == {}


def test_the_rate_is_carried_to_untuned_sizes_by_a_power_law(tmp_path):
    best = bowl(lambda run: {8: 0.04, 16: 0.02}[run.config.model.width])
    study, found = settle(tmp_path, best, protocol="baseline", sizes=["w8", "w16"])
    small, medium, large = (study.cells[size, "prenorm"].account.params for size in SIZES)
    expected = 0.02 * 0.5 ** (math.log(large / medium) / math.log(medium / small))
    assert found.choices["w32", "block"].lr == pytest.approx(expected, rel=1e-3)
    assert found.choices["w32", "prenorm"].basis == "fitted"
