import collections
import math

import pytest

from attnres_jax.records.run import Outcome
from attnres_jax.records.study import RETREAT
from sweeps.planning.tuning import loss_of_outcome, reported_runs, tune
from tests.support.tuning_simulation import SITUATIONS, measure
from tests.sweeps.planning import support
from tests.sweeps.planning.support import BASE, SIZES, make_study

# With the queries' rate fixed, the learning rate is all that is tuned.
RATE_ONLY = BASE | {"optimizer.queries.lr_scale": 1}


def settle(loss, variants=("prenorm", "block"), base=RATE_ONLY, **tuning):
    tuning = {"lrs": [0.01, 0.02, 0.04], **tuning}
    study = make_study(base=base, sizes=SIZES, variants=list(variants), tuning=tuning)
    return study, support.settle(study, loss)


def bowl(best):
    return lambda run: 2 + math.log(run.config.optimizer.lr / best(run)) ** 2


def by_variant(run):
    return {"prenorm": 0.02, "block": 0.08, "full": 0.005}[run.config.variant]


def test_the_papers_protocol_tunes_the_baseline_alone_on_seeds_of_its_own():
    _, found = settle(bowl(by_variant), protocol="baseline")
    assert {(run.config.variant, run.config.seed) for run in found.trials} == {("prenorm", 1000), ("prenorm", 1001)}
    assert len(found.trials) == 3 * (3 + 1)
    assert {choice.lr for choice in found.choices.values()} == {0.02}


def test_equal_budgets_stay_equal_when_the_grid_grows():
    _, found = settle(bowl(by_variant), protocol="equal")
    assert [found.choices["w8", name].lr for name in ("prenorm", "block")] == [0.02, 0.08]
    assert {choice.basis for choice in found.choices.values()} == {"tuned"}
    assert collections.Counter(run.config.variant for run in found.trials) == {"prenorm": 18, "block": 18}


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
    # The slope is shrunk a little towards 0.
    assert expected < found.choices["w32", "block"].lr < 1.1 * expected
    assert found.choices["w32", "prenorm"].basis == "fitted"


def test_noise_in_two_winners_cannot_decide_the_third_size():
    """The best rate is midway between two of a coarse grid. By luck one variant's winners rise, the other's fall."""

    def loss(run):
        rate = run.config.optimizer.lr
        is_lucky = (rate > 0.02) == ((run.config.variant == "block") == (run.config.size == "w8"))
        return 2 + 0.02 * math.log2(rate / 0.02) ** 2 - 0.005 * is_lucky

    _, found = settle(loss, protocol="equal", lrs=[0.0025, 0.01, 0.04, 0.16], sizes=["w8", "w16"])
    rates = {variant: [found.choices[size, variant].lr for size in SIZES] for variant in ("prenorm", "block")}
    assert (rates["prenorm"][:2], rates["block"][:2]) == ([0.01, 0.04], [0.04, 0.01])
    assert rates["block"][2] == pytest.approx(rates["prenorm"][2], rel=0.01)
    assert rates["block"][2] == pytest.approx(0.02, rel=0.2)


def test_a_variant_keeps_its_own_level_and_moves_no_other_variants_rate():
    def rates(*variants):
        _, found = settle(bowl(by_variant), variants, protocol="equal", sizes=["w8", "w16"])
        return [found.choices["w32", variant].lr for variant in variants]

    assert rates("prenorm", "block") == [0.02, 0.08]
    assert rates("prenorm", "block", "full") == [0.02, 0.08, 0.005]


def test_the_further_seeds_are_none_of_the_reported_ones():
    tuning = {"protocol": "baseline", "lrs": [0.01, 0.02, 0.04]}
    study = make_study(variants=["prenorm"], seeds=[1001], tuning=tuning)
    assert {run.config.seed for run in support.settle(study, bowl(by_variant)).trials} == {1000, 1002}


def tune_with_reported(loss_of_reported):
    """The trials choose 0.02 for all. Full borrows from Block."""
    tuning = {"protocol": "equal", "lrs": [0.01, 0.02, 0.04], "sizes": ["w8", "w16"], "borrow": {"full": "block"}}
    variants = ["prenorm", "block", "full"]
    study = make_study(base=RATE_ONLY, sizes=SIZES, variants=variants, seeds=[0, 1], tuning=tuning)
    found = tune(study, lambda run: bowl(lambda run: 0.02)(run) if run.config.seed > 1 else loss_of_reported(run))
    lowered = {run.name: run.config.optimizer.lr for run, _ in reported_runs(study, found)}
    retreats = [run for run, searched in zip(found.trials, found.searched, strict=True) if searched == RETREAT]
    return {name: rate for name, rate in lowered.items() if rate != 0.02}, retreats


@pytest.mark.parametrize(("safe_rate", "rate", "collapsed"), [(0.01, 0.01, [0.02]), (0, 0.005, [0.02, 0.01])])
def test_a_reported_run_that_collapses_lowers_the_rate_of_all_its_seeds_twice_at_most(safe_rate, rate, collapsed):
    lowered, retreats = tune_with_reported(
        lambda run: math.inf if run.name == "w32 block seed 1" and run.config.optimizer.lr > safe_rate else None
    )
    assert lowered == {f"w32 {variant} seed {seed}": rate for variant in ("block", "full") for seed in (0, 1)}
    assert [run.config.optimizer.lr for run in retreats] == collapsed


def test_no_reported_loss_and_no_borrowers_collapse_changes_a_choice():
    assert tune_with_reported(lambda run: math.inf if run.config.variant == "full" else 99.0) == ({}, [])


def test_a_collapsed_run_has_no_loss_that_could_win():
    assert loss_of_outcome(Outcome(status="collapsed", val_loss=5.5)) == math.inf


def test_on_planted_surfaces_noise_decides_nothing_and_a_real_gain_is_found():
    """A quick form of the table in docs/guides/tuning.md. The bounds allow for how few studies these are."""
    identical = measure(SITUATIONS["Identical"], 60)
    assert identical.verdict <= 10 / 60
    assert identical.rates_agree >= 52 / 60
    assert measure(SITUATIONS["1.25"], 20).better >= 14 / 20
    assert measure(SITUATIONS["A cliff"], 40).risky_tuned <= 0.1


def test_with_base_width_the_rate_follows_the_nearest_size_and_falls_with_the_length():
    base = RATE_ONLY | {"train": {"batch": 8, "tokens_per_param": 2}, "optimizer": {"base_width": 8}}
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


@pytest.mark.parametrize(("truth", "trials"), [(0.02, 3 + 1), (0.005, 5 + 1)])
def test_the_check_keeps_a_right_prediction_and_corrects_a_wrong_one(truth, trials):
    sizes = SIZES | {"w64": {"model": {"width": 64}}}
    tuning = {"protocol": "baseline", "lrs": [0.01, 0.02, 0.04], "sizes": ["w8"], "length_exponent": 0}
    base = RATE_ONLY | {"optimizer": {"base_width": 8}}
    study = make_study(base=base, sizes=sizes, tuning=tuning | {"check_size": "w32"})
    best = bowl(lambda run: {8: 0.02, 32: truth}[run.config.model.width])

    found = support.settle(study, best)
    checked = found.choices["w32", "prenorm"]
    assert (checked.lr, checked.predicted_lr, checked.basis) == (truth, 0.02, "tuned")
    assert sum(trial.config.size == "w32" for trial in found.trials) == trials
    assert found.choices["w64", "block"].lr == truth

    waiting = support.settle(study, lambda run: best(run) if run.config.size == "w8" else None)
    assert {size for size, _ in waiting.choices} == {"w8"}
