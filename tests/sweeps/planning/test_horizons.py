import re

import pytest

from attnres_jax.base.errors import UserError
from sweeps.folders.study_state import StudyState
from sweeps.placement.plan import make_plan
from sweeps.planning.horizons import shared_flops
from sweeps.planning.layering import Document
from tests.support.helpers import ROOT
from tests.sweeps.planning.support import BASE, make_study, settle

# One epoch of the sample store lies between the shortest and the longest.
HORIZONS = [10, 20, 40]
SHARED = BASE | {"train": {"batch": 8}, "optimizer": {"schedule": "wsd", "warmup_steps": 5}}


def with_horizons(assignments=(), **values):
    return make_study(assignments, **{"base": SHARED, "horizons": HORIZONS, **values})


def test_each_horizon_is_the_run_that_it_would_be_alone():
    runs = with_horizons(variants=["block"], horizons=[40, 10, 20]).reported_runs()
    assert [(run.config.size, run.describe().horizon) for run in runs] == [("a@10", 10), ("a@20", 20), ("a@40", 40)]
    for run, horizon in zip(runs, HORIZONS, strict=True):
        (alone,) = make_study([f"train.tokens_per_param={horizon}"], base=SHARED, variants=["block"]).reported_runs()
        assert run.identity == alone.identity
        assert alone.trunk is None


def test_a_trunk_belongs_to_one_model_variant_and_seed_even_past_an_epoch(tmp_path):
    study = with_horizons(seeds=[0, 1], sizes={"a": {}, "b": {"model.heads": 2}})
    runs = study.reported_runs()
    assert {"data.order" in run.defining_settings for run in runs} == {False, True}
    owners = {(run.trunk, run.config.size[0], run.config.variant, run.config.seed) for run in runs}
    assert len(owners) == len({run.trunk for run in runs}) == 8

    state = StudyState(study, tmp_path)
    state.update({})
    folders = state.trunk_folders(study.run("b@20", "block", 1))
    assert folders == [state.folder_of(study.run(size, "block", 1)) for size in ("b@10", "b@40")]


def test_a_longer_horizon_joins_the_trunk_and_changes_no_run():
    before = with_horizons(variants=["block"], horizons=[10, 20]).reported_runs()
    after = with_horizons(variants=["block"]).reported_runs()
    assert [run.identity for run in before] == [run.identity for run in after[:2]]
    assert after[2].trunk == before[0].trunk


def test_horizons_in_the_ratio_1_2_4_cost_1_15_times_the_longest():
    values = {"base": SHARED, "horizons": HORIZONS, "sizes": ["a"], "variants": ["block"]}
    plan = make_plan(Document("study", values, ROOT))
    # The trunk is 80% of the longest, and the cooldowns are 5%, 10% and 20%.
    assert plan.total_flops / plan.runs[-1].flops == pytest.approx(1.15, abs=0.005)
    assert plan.total_flops + plan.shared_flops == pytest.approx(sum(run.flops for run in plan.runs))
    assert shared_flops(make_study().reported_runs()) == 0


@pytest.mark.parametrize(("horizon", "tuned_size"), [(None, "a@10"), (20, "a@20")])
def test_one_horizon_is_tuned_and_all_take_its_choice(horizon, tuned_size):
    settings = {"optimizer.weight_decay": [0.0, 0.1, 0.2]}
    study = with_horizons(tuning={"protocol": "equal", "lrs": [1, 2, 4], "horizon": horizon, "settings": settings})
    found = settle(study, lambda run: abs(run.config.optimizer.lr - 2) + run.config.optimizer.weight_decay)
    assert {(run.config.size, run.trunk) for run in found.trials} == {(tuned_size, None)}
    assert list(found.choices) == list(study.cells)
    runs = [study.run(size, "block", 0, choice.lr, choice.settings) for (size, _), choice in found.choices.items()]
    assert {(run.config.optimizer.lr, run.config.optimizer.weight_decay) for run in runs} == {(2, 0)}
    assert len({run.trunk for run in runs} - {None}) == 1
    assert found.choices["a@40", "block"].tuned_at == tuned_size


def test_a_tuned_batch_leaves_the_horizons_on_one_trunk():
    study = with_horizons(tuning={"protocol": "equal", "lrs": [1, 2, 4], "settings": {"train.batch": [4, 8]}})
    runs = [study.run(size, "block", 0, 2.0, {"train.batch": 4}) for size in study.sizes]
    assert [run.horizon for run in runs] == HORIZONS
    assert [run.account.tokens for run in runs] == [study.cells[size, "prenorm"].account.tokens for size in study.sizes]
    assert len({run.trunk for run in runs} - {None}) == 1


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("optimizer.schedule=cosine", "needs `optimizer: {schedule: wsd, warmup_steps: N}`"),
        ("optimizer.warmup=0.05", "needs `optimizer: {schedule: wsd, warmup_steps: N}`"),
        ("train.steps=100", "train.steps must go"),
        ("sizes.a.train.tokens_per_param=10", "train.tokens_per_param must go"),
        ("budgets=[1e9]", "cannot go with budgets"),
        ("report=ablation", "need `report: scaling`"),
        ("horizons=[10, 10.01]", "a@10 and a@10.01 are both"),
        ("horizons=[0.5, 10]", "size a@0.5, variant prenorm: optimizer.warmup_steps (5) exceeds"),
        ("variants={block: {optimizer.warmup_steps: 6}}", "differ in warmup"),
    ],
)
def test_horizons_that_cannot_work_get_a_message(assignment, message):
    with pytest.raises(UserError, match=re.escape(message)):
        with_horizons([assignment])
