"""The study key `tuning.settings`, from the study's text to its manifest."""

import collections
import math
import random
import re

import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.records.run import Outcome
from attnres_jax.records.study import StudyManifest
from attnres_jax.residuals import registry
from sweeps.folders.study_state import StudyState
from sweeps.planning.spaces import warn_of_untuned
from sweeps.planning.tuning import fewest_trials, tune
from tests.sweeps.planning.support import BASE, SIZES, make_study, settle

DECAY = "optimizer.weight_decay"
QUERIES = "optimizer.queries.lr_scale"
BLOCK_SIZE = "residual.sublayers_per_block"
BOTH = {DECAY: [0.05, 0.1, 0.2], QUERIES: [0.25, 0.5, 1]}
IN_TOKENS = BASE | {"train": {"batch": 8, "tokens": 50_000}}


def tuned(settings, assignments=(), tuning=None, **values):
    tuning = {"protocol": "equal", "lrs": [0.01, 0.02, 0.04], "settings": settings} | (tuning or {})
    return make_study(assignments, tuning=tuning, **values)


def bowl(run):
    """The best rate is 0.02, the best decay 0.2, and the best factor for the queries 0.125."""
    optimizer = run.config.optimizer
    ratios = [optimizer.lr / 0.02, optimizer.weight_decay / 0.2]
    if run.config.scheme != "prenorm":
        ratios.append(optimizer.queries.lr_scale / 0.125)
    return 2 + sum(math.log(ratio) ** 2 for ratio in ratios)


def test_a_key_goes_only_to_the_variants_that_have_it():
    study = tuned(BOTH | {BLOCK_SIZE: [1, 2]}, variants=["prenorm", "block", "full"])
    found = settle(study, bowl)
    assert [(choice.lr, choice.settings) for choice in found.choices.values()] == [
        (0.02, {DECAY: 0.2}),
        (0.02, {DECAY: 0.2, QUERIES: 0.125, BLOCK_SIZE: 1}),
        (0.02, {DECAY: 0.2, QUERIES: 0.125}),
    ]
    assert {run.config.optimizer.queries.lr_scale for run in found.trials if run.config.variant == "prenorm"} == {1}
    assert len({run.identity for run in found.trials}) == len(found.trials)


def test_a_variant_keeps_its_own_value_and_a_borrower_searches_only_what_its_lender_lacks():
    variants = {
        "prenorm": None,
        "block": None,
        "control": {"residual.scheme": "block", QUERIES: 1.0},
        "full": None,
    }
    found = settle(tuned(BOTH, variants=variants, tuning={"borrow": {"control": "block", "full": "prenorm"}}), bowl)
    assert found.choices["a", "control"].settings == {DECAY: 0.2}
    assert found.choices["a", "full"].settings == {DECAY: 0.2, QUERIES: 0.125}
    assert not any(run.config.variant == "control" for run in found.trials)
    of_full = [run.config.optimizer for run in found.trials if run.config.variant == "full"]
    assert {(optimizer.lr, optimizer.weight_decay) for optimizer in of_full} == {(0.02, 0.2)}


def test_sizes_that_are_not_tuned_take_the_settings_of_the_nearest():
    def loss(run):
        best = {8: 0.05, 16: 0.2}[run.config.model.width]
        return math.log(run.config.optimizer.lr / 0.02) ** 2 + math.log(run.config.optimizer.weight_decay / best) ** 2

    study = tuned({DECAY: BOTH[DECAY]}, sizes=SIZES, tuning={"protocol": "baseline", "sizes": ["w8", "w16"]})
    found = settle(study, loss)
    assert [choice.settings[DECAY] for choice in found.choices.values()] == [0.05, 0.05, 0.2, 0.2, 0.2, 0.2]


def test_a_winner_on_the_edge_is_named():
    found = settle(tuned(BOTH, tuning={"max_extensions": 1}), bowl)
    assert [choice.edges for choice in found.choices.values()] == [[], [QUERIES]]


def test_a_value_at_which_most_seeds_diverge_cannot_win():
    def loss(run):
        if run.config.optimizer.weight_decay == 0.2:
            return 0.0 if run.config.seed == 1000 else math.inf
        return bowl(run)

    tuning = {"seeds": [1000, 1001, 1002], "max_extensions": 0}
    found = settle(tuned({DECAY: BOTH[DECAY]}, variants=["prenorm"], tuning=tuning), loss)
    assert found.choices["a", "prenorm"].settings == {DECAY: 0.1}


def test_equal_trials_gives_every_variant_as_many_as_the_one_with_most():
    def counts(equal_trials):
        found = settle(tuned(BOTH, tuning={"equal_trials": equal_trials}), bowl)
        return collections.Counter(run.config.variant for run in found.trials)

    unequal = counts(equal_trials=False)
    assert unequal["prenorm"] < unequal["block"]
    assert counts(equal_trials=True) == dict.fromkeys(["prenorm", "block"], unequal["block"])


def test_the_order_in_which_results_arrive_changes_nothing():
    def loss(run):
        return bowl(run) + random.Random(run.identity).random()

    study = tuned(BOTH, tuning={"equal_trials": True})
    expected = settle(study, loss)
    draw = random.Random(0)
    results = {}
    while missing := [
        run for run in tune(study, lambda run: results.get(run.identity)).trials if run.identity not in results
    ]:
        run = draw.choice(missing)
        results[run.identity] = loss(run)
    assert results.keys() == {run.identity for run in expected.trials}
    assert tune(study, lambda run: results.get(run.identity)).choices == expected.choices


def test_the_fewest_trials_are_the_sum_of_the_grids():
    study = tuned(BOTH, tuning={"seeds": [7, 8], "equal_trials": False})
    counts = collections.Counter(run.config.variant for run in fewest_trials(study))
    # The lines cross at the starting point, and each further setting adds one step along a valley.
    # The winner gets one further seed.
    assert counts == {"prenorm": 2 * (3 + 2 + 1) + 1, "block": 2 * (3 + 2 + 2 + 2) + 1}


def test_every_batch_sees_exactly_the_same_tokens():
    study = tuned({"train.batch": [4, 8, 16]}, base=IN_TOKENS)
    found = settle(
        study, lambda run: bowl(run) + abs(run.config.train.batch - {"prenorm": 4, "block": 32}[run.config.variant])
    )
    assert [choice.settings["train.batch"] for choice in found.choices.values()] == [4, 32]
    (tokens,) = {run.account.tokens for run in found.trials}
    assert tokens == pytest.approx(50_000, rel=0.02)


def test_the_warmup_may_be_tuned_where_all_variants_get_the_same():
    settings = {"optimizer.warmup": [0.1, 0.2, 0.4]}
    study = tuned(settings, tuning={"protocol": "baseline"})
    found = settle(study, lambda run: bowl(run) + abs(run.config.optimizer.warmup - 0.2))
    assert [choice.settings["optimizer.warmup"] for choice in found.choices.values()] == [0.2, 0.2]
    assert tuned(settings, allow_mismatch=["warmup"]).spaces["a", "prenorm"].values == settings


def test_the_manifest_and_the_reported_runs_carry_the_choice(tmp_path):
    study = tuned(BOTH)
    state = StudyState(study, tmp_path)
    outcomes = {}
    state.update(outcomes)
    while not state.settled_runs():
        outcomes |= {run.folder_name: Outcome(status="finished", val_loss=bowl(run)) for run in state.tuning.trials}
        state.update(outcomes)
    state.write_manifest()

    manifest = StudyManifest.read(tmp_path)
    assert manifest.runs[1].settings == manifest.learning_rates[1].settings == {DECAY: 0.2, QUERIES: 0.125}
    assert manifest.trials[0].settings == {DECAY: 0.1}
    assert {trial.searched for trial in manifest.trials} == {"optimizer.lr", DECAY, QUERIES, "confirm", "spare"}
    by_hand = make_study(base=BASE | {"optimizer.lr": 0.02, DECAY: 0.2, QUERIES: 0.125}).reported_runs()[1]
    assert manifest.runs[1].folder == by_hand.folder_name


def test_set_changes_adds_and_removes_keys_and_keeps_their_order():
    def settings(*assignments):
        return list(tuned(BOTH, assignments).config.tuning.settings.items())

    assert settings(f"tuning.settings.{DECAY}=[0,1]") == [(DECAY, [0, 1]), (QUERIES, BOTH[QUERIES])]
    assert settings(f"tuning.settings={{{BLOCK_SIZE}: [1, 2]}}") == [*BOTH.items(), (BLOCK_SIZE, [1, 2])]
    assert settings(f"tuning.settings.{DECAY}=null", f"{DECAY}=0") == [(QUERIES, BOTH[QUERIES])]
    assert settings("tuning.settings=null") == []
    assert settings("variants=[prenorm]") == list(BOTH.items())
    with pytest.raises(UserError, match=f"tuning chooses {DECAY}"):
        settings(f"{DECAY}=0")


@pytest.mark.parametrize(
    ("key", "values", "message"),
    [
        ("residual.streams", [2, 4], "no variant of this study has residual.streams"),
        ("residual.windw", [2, 4], "Their schemes have: residual.activation"),
        ("model.kimi.experts", [8, 16], "no variant of this study has model.kimi.experts"),
        ("optimizer.weight_deacy", [0, 1], "Did you mean 'weight_decay'?"),
        ("optimizer.lr", [0.1, 1], "give its values as tuning.lrs"),
        ("seed", [1, 2], "which runs form a pair"),
        ("residual.scheme", ["block", "full"], "which runs form a pair"),
        ("data.context", [8, 16], "not comparable"),
        ("train.steps", [8, 16], "the longest run would win"),
        ("train.batch", [8, 16], "cannot go with train.steps"),
        ("optimizer.warmup", [0.1, 0.2], "could come to differ in warmup"),
        ("optimizer.schedule", ["cosine", "wsd"], "could come to differ in schedule"),
        ("model.width", [8, 16], "model.width = 16: it changes the model's size"),
        ("model.vocab_size", [300, 400], "changes the model's size"),
        ("mesh.fsdp", [1, 2], "does not change the loss"),
        ("train.accumulate", [1, 2], "one and the same result"),
        (DECAY, [-1, 0.1], "optimizer.weight_decay = -1: optimizer.weight_decay: should be greater"),
        (DECAY, [0.1], "two or more"),
        (DECAY, 0.1, "two or more"),
        (DECAY, [0.1, 0.1], "listed twice"),
        (DECAY, [0.1, math.nan], "finite"),
    ],
)
def test_a_key_that_cannot_be_tuned_gets_a_message(key, values, message):
    with pytest.raises(UserError, match=re.escape(message)):
        tuned({key: values})


@pytest.mark.parametrize(
    ("tuning", "message"),
    [
        ({"length_exponent": 0.3}, "needs tuning.sizes"),
        ({"sizes": ["w8"]}, "at least 2 sizes"),
        ({"sizes": ["w8"], "length_exponent": 0.3}, "unless every run has optimizer.base_width"),
        ({"sizes": ["w8", "w16"], "check_size": "w16"}, "tuned already"),
        ({"sizes": ["w8", "w16"], "check_size": "w33"}, "Did you mean 'w32'?"),
        ({"horizon": 10}, "must be one of the study's horizons"),
    ],
)
def test_a_tuning_block_that_makes_no_sense_gets_a_message(tuning, message):
    with pytest.raises(UserError, match=re.escape(message)):
        tuned({}, sizes=SIZES, variants=["prenorm"], tuning=tuning)


def test_rates_alone_also_tune_what_each_scheme_declares():
    study = tuned({}, variants=["prenorm", "block", "layerscale"])
    assert study.tuned_keys == [QUERIES, "residual.init"]
    choices = settle(study, bowl).choices
    assert [list(choice.settings) for choice in choices.values()] == [[], [QUERIES], ["residual.init"]]
    assert choices["a", "block"].settings == {QUERIES: 0.1}


def test_a_study_fixes_a_declared_setting_by_stating_it_and_changes_its_grid_by_listing_it():
    assert tuned({}, [f"{QUERIES}=1"]).tuned_keys == []
    assert tuned({}, base=BASE | {QUERIES: 1}).tuned_keys == []
    assert tuned({}, variants={"prenorm": None, "block": {QUERIES: 1}}).tuned_keys == []
    assert tuned({QUERIES: [2, 3]}).spaces["a", "block"].values == {QUERIES: [2, 3]}
    assert make_study().tuned_keys == []


def test_two_schemes_that_declare_one_key_search_their_own_grids_even_if_one_borrows(monkeypatch):
    monkeypatch.setattr(registry.BUILT_IN["delta"], "tunable", {QUERIES: (0.0625, 0.125, 0.25)})
    borrow = {"delta": "block", "full": "block"}
    found = settle(tuned({}, variants=["block", "delta", "full"], tuning={"borrow": borrow}), bowl)
    assert [choice.settings[QUERIES] for choice in found.choices.values()] == [0.1, 0.125, 0.1]


def test_a_declared_grid_that_the_study_cannot_use_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setattr(registry.BUILT_IN["delta"], "tunable", {QUERIES: (-1.0, 1.0)})
    with pytest.raises(UserError, match=f"variant delta: .* Its scheme declares that grid. Give {QUERIES} a value"):
        tuned({}, variants=["delta"])


def test_one_warning_names_the_tunable_settings_that_are_neither_tuned_nor_stated(capsys):
    def warning(study):
        warn_of_untuned(study.config, study.cells.values())
        return capsys.readouterr().err

    text = warning(make_study(sizes=["a", "b"], variants=["prenorm", "block", "full"]))
    assert text.count("warning:") == 1
    assert f"{QUERIES} for block, full." in text
    assert warning(tuned({})) == ""
    assert warning(make_study([f"{QUERIES}=1"])) == ""
    assert warning(make_study(variants=["prenorm"])) == ""
