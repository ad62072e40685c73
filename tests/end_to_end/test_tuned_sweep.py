"""Sweeps that tune several settings or share a trunk, with real workers."""

import os
import signal

import pandas as pd
import pytest

from attnres_jax.records.run import Result
from attnres_jax.records.study import StudyManifest
from tests.support.helpers import MICRO, attnres, start, sweep_here, wait_for, write_yaml

DECAY = "optimizer.weight_decay"
QUERIES = "optimizer.queries.lr_scale"
STUDY = {
    "base": MICRO,
    "sizes": {"a": {"train": {"steps": 30}}},
    "variants": ["prenorm", "block"],
    "tuning": {
        "protocol": "equal",
        "lrs": [0.01, 0.03, 0.09],
        "settings": {DECAY: [0.1, 1], QUERIES: [0.1, 1]},
        "max_extensions": 0,
    },
    "report": "ablation",
}


@pytest.mark.slow
def test_a_sweep_that_is_killed_while_it_tunes_resumes_to_the_same_choices(tmp_path):
    study = write_yaml(tmp_path / "study.yaml", STUDY)
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    sweep_here(study, whole)
    expected = StudyManifest.read(whole)

    sweep = start("sweep", study, "--out", killed, start_new_session=True)
    # The six trials of the rate come first, so this is in the search of the weight decay.
    wait_for(lambda: len(list(killed.glob("runs/*/result.json"))) >= 7, sweep)
    os.killpg(sweep.pid, signal.SIGKILL)
    sweep.communicate()
    assert StudyManifest.read(killed).learning_rates == []
    sweep_here(study, killed)

    assert StudyManifest.read(killed).learning_rates == expected.learning_rates
    assert [list(choice.settings) for choice in expected.learning_rates] == [[DECAY], [DECAY, QUERIES]]
    for name in ("tuning.csv", "results.csv"):
        columns = ["folder", "lr", DECAY, QUERIES, "loss"]
        pd.testing.assert_frame_equal(pd.read_csv(killed / name)[columns], pd.read_csv(whole / name)[columns])

    trials = pd.read_csv(whole / "tuning.csv")
    assert trials.loss.is_unique
    points = trials[trials.seed <= 1001].groupby(["variant", "lr", DECAY, QUERIES]).loss.agg(["mean", "size"])
    confirmed = points[points["size"] == 2].reset_index()
    best = confirmed.loc[confirmed.groupby("variant")["mean"].idxmin()].set_index("variant")
    reported = pd.read_csv(whole / "results.csv").set_index("variant")
    for variant in STUDY["variants"]:
        assert reported.loc[variant, ["lr", DECAY]].tolist() == best.loc[variant, ["lr", DECAY]].tolist()
    assert reported.loc["block", QUERIES] == best.loc["block", QUERIES]


@pytest.mark.slow
def test_a_horizon_added_later_starts_from_the_trunk(tmp_path):
    base = MICRO | {"train": {"batch": 8}, "optimizer": {"lr": 0.02, "schedule": "wsd", "warmup_steps": 3}}
    study = write_yaml(tmp_path / "study.yaml", {"base": base, "sizes": ["a"], "variants": ["block"]})
    shared = tmp_path / "shared"
    sweep_here(study, shared, "horizons=[3,6]")
    attnres("sweep", study, "--out", shared, "--set=horizons=[3,6,12]")

    table = pd.read_csv(shared / "results.csv")
    assert (table.horizon.tolist(), table.trunk.nunique()) == ([3, 6, 12], 1)
    results = [Result.read(shared / "runs" / folder) for folder in table.folder]
    trained_steps = sum(result.steps - result.resumed_from_step for result in results)
    assert trained_steps / results[-1].steps == pytest.approx(1.15, abs=0.02)
