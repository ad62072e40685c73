"""Knowing what a row is: a seed, a checkpoint, a trial, or a run that did not finish."""

import numpy as np
import pandas as pd
import pytest

from attnres_jax import UserError
from tests.analysis.sources.support import CASES, saved, says, select_from

CHECKPOINTS = pd.read_csv(CASES / "checkpoints_one_seed.csv")
GRID = pd.read_csv(CASES / "lr_and_batch.csv")
LADDER = pd.read_csv(CASES / "blown_up_clean.csv")
VARIANT = LADDER.variant.iloc[-1]


@pytest.fixture
def select(tmp_path):
    return lambda frame, **options: select_from(saved(frame, tmp_path / "runs.csv"), **options)


@pytest.mark.parametrize(
    "table",
    [
        CHECKPOINTS.rename(columns={"step": "trainer/global_step"}),
        CHECKPOINTS.rename(columns={"step": "iteration"}).drop(columns="seed"),
        CHECKPOINTS.assign(run_name=CHECKPOINTS.variant + "-a").drop(columns="step"),
        CHECKPOINTS.assign(name=CHECKPOINTS.variant + "-step" + CHECKPOINTS.step.astype(str)),
        CHECKPOINTS.assign(checkpoint="checkpoint-" + CHECKPOINTS.step.astype(str)).drop(columns="step"),
        CHECKPOINTS.assign(flops=3.6e8 * CHECKPOINTS.tokens).drop(columns=["params", "tokens"]),
        CHECKPOINTS.assign(flops=3.6e8 * CHECKPOINTS.tokens).drop(columns="params"),
        CHECKPOINTS.assign(lr=1 / CHECKPOINTS.step),
        CHECKPOINTS.drop(columns="tokens"),
    ],
    ids=lambda table: "-".join(table.columns[1:]),
)
def test_checkpoints_share_a_run_however_the_table_shows_them(select, table):
    selection = select(table)
    assert selection.runs.groupby("run").variant.agg(["size", "nunique"]).values.tolist() == [[10, 1], [10, 1]]
    assert says(selection, "checkpoints of 2 run(s)")


def test_rows_are_separate_runs_if_they_have_their_own_names_or_the_user_says_so(select):
    export = CHECKPOINTS.assign(Name=[f"brisk-{letter}" for letter in "abcdefghijklmnopqrst"])
    assert not select(export).has_checkpoints
    assert not select(CHECKPOINTS, step="none").has_checkpoints
    unmarked = CHECKPOINTS.drop(columns="step")
    assert not select(unmarked).has_checkpoints
    assert says(select(unmarked), "--column step=")
    assert select(unmarked, step="tokens").has_checkpoints


def test_a_runs_name_at_many_token_counts_is_no_variant(select):
    table = CHECKPOINTS.assign(run_name=CHECKPOINTS.variant + "-a").drop(columns=["variant", "params", "seed"])
    runs = select(table).runs
    assert (runs.variant.nunique(), runs.run.nunique()) == (1, 2)


def test_of_steps_that_all_give_the_planned_tokens_the_last_counts(select):
    runs = select(CHECKPOINTS.assign(tokens=2e9)).runs
    assert sorted(runs.loss) == sorted(CHECKPOINTS.val_loss[CHECKPOINTS.step == 5000])


@pytest.mark.parametrize("header", ["batch_size", "config.weight_decay", "params.dropout", "Global BS"])
def test_the_best_of_any_swept_hyperparameter_counts(select, header):
    table = GRID[GRID.lr == 0.002].drop(columns="lr").rename(columns={"batch_size": header})
    selection = select(table)
    assert sorted(selection.runs.loss) == sorted(table.groupby(["variant", "params"]).loss.min())
    assert says(selection, header)


def test_an_unknown_column_that_tells_rows_apart_must_be_explained(select):
    table = GRID[GRID.lr == 0.002].drop(columns="lr").rename(columns={"batch_size": "gamma"})
    with pytest.raises(UserError, match=r"--column 'setting=gamma' for trials or --column 'seed=gamma'"):
        select(table)
    assert len(select(table, setting="gamma").runs) == 8
    assert len(select(table, seed="gamma").runs) == len(table)


def test_measurements_and_numbers_of_repeats_are_no_settings(select):
    noise = np.random.default_rng(0).random(len(LADDER))
    table = LADDER.rename(columns={"seed": "repeat"}).assign(batch_time=noise, hellaswag=noise.round(3), host="a")
    table.loc[table.variant == VARIANT, "host"] = "b"
    table["loss"] += noise / 1e6  # Two of its rounded losses are equal, and would pass for copies.
    selection = select(table)
    assert len(selection.runs) == len(LADDER)
    assert selection.differences("baseline", VARIANT) == []


@pytest.mark.parametrize(("lost", "status", "rate"), [(1, "diverged", 8), (2, "crashed", 4), (2, "running", 8)])
def test_a_rate_wins_only_if_most_of_its_ended_runs_finish(select, lost, status, rate):
    table = pd.DataFrame({"flops": 1e18, "seed": [0, 1, 2] * 2, "lr": [4] * 3 + [8] * 3, "state": "finished"})
    table["loss"] = 3 - table.lr / 100 + table.seed / 1000
    table.loc[6 - lost :, "state"] = status
    assert set(select(table).runs.lr) == {rate}


def test_the_settings_in_which_arms_differ_are_compared_size_by_size(select):
    is_variant = LADDER.variant == VARIANT
    table = LADDER.assign(
        optimizer=np.where(is_variant, "Muon", "AdamW"),
        batch=LADDER["size"].str[1:].astype(int) * 32 + 32,
        weight_decay=np.where(is_variant, "1e-1", "0.10"),
        qk_norm=np.where(is_variant, "on", None),
        warmup=np.where(is_variant & (LADDER["size"] == "s4"), 0.2, 0.1),
    )
    assert list(map(str, select(table, allowed=["warmup"]).differences("baseline", VARIANT))) == [
        "warmup (0.2 against 0.1)",
        "optimizer (muon against adamw)",
        "qk_norm (on against (blank))",
    ]


def test_models_of_nearly_one_size_pair_up_but_others_do_not(select):
    base = pd.DataFrame({"variant": "baseline", "params": [1e8, 2e8, 4e8], "tokens": 1e10, "loss": [3.3, 3.2, 3.1]})
    for factor, cells in ((1.03, 3), (1.4, 6)):
        ours = base.assign(variant="ours", params=base.params * factor, tokens=1e10 + 4096)
        assert select(pd.concat([base, ours])).runs.cell.nunique() == cells


def test_a_mean_over_seeds_is_no_seed_and_a_variant_may_be_called_mean(select):
    means = LADDER.groupby(["variant", "size"], as_index=False).mean().assign(seed="mean")
    assert len(select(pd.concat([LADDER, means])).runs) == len(LADDER)
    assert set(select(LADDER.replace(VARIANT, "mean")).runs.variant) == {"baseline", "mean"}


def test_rows_with_an_unknown_status_are_fitted_on_request(select):
    table = LADDER.assign(status=np.where(LADDER.seed == 0, "archived", "bad"))
    assert select(table).runs.empty
    assert len(select(table, status="none", where=["status == archived"]).runs) == 10


def test_a_blank_status_is_finished_only_in_a_column_that_notes_trouble_alone(select):
    for usual, fitted in ((None, 29), ("done", 28)):
        assert len(select(LADDER.assign(status=["failed", None, *[usual] * 28])).runs) == fitted


@pytest.mark.parametrize("setting", ["lr", "batch_size"])
def test_a_trial_with_fewer_steps_is_no_earlier_checkpoint(select, setting):
    trials = {"variant": "a", "params": 1e8, "tokens": 2e9, setting: [1, 2], "step": [2000, 1000], "loss": [3.2, 3.1]}
    assert select(pd.DataFrame(trials)).runs.loss.tolist() == [3.1]
