"""Runs that collapsed or diverged are not fitted, and leaving them out flatters nobody."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest

import analysis
from analysis.power import pilot_noise
from tests.analysis import invented
from tests.analysis.report import studies
from tests.analysis.sources.support import CASES, saved

LEAGUE = CASES / "collapsed_league.csv"
LADDER = CASES / "collapsed_ladder.csv"


def text_of(result):
    return " ".join(result.summary().split())


def verdicts_in(value):
    if isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return set()
    return {value.get("verdict")}.union(*map(verdicts_in, value.values())) - {None}


def test_five_of_eight_runs_at_the_uniform_loss_make_a_variant_unstable():
    result = analysis.fit(LEAGUE)
    found = result.to_dict()
    assert found["unstable"] == {"muddformer": {"collapsed": 5, "diverged": 0, "runs": 8, "sizes": ["16x16"]}}
    assert "MUDDFormer is unstable: 5 of its 8 runs collapsed" in text_of(result)
    assert "MUDDFormer is unstable: 5 of its 8 runs collapsed" in result.to_latex()
    assert [outlier for outlier in found["outliers"] if outlier["variant"] == "muddformer"] == []
    verdicts = {variant: gap["verdict"] for variant, (gap,) in found["gaps"].items()}
    assert verdicts == {"block": "better", "postnorm": "worse", "muddformer": "unstable"}


@pytest.mark.parametrize("uniform", [None, math.log(256), math.log(50_257)], ids=["ours", "bytes", "gpt2"])
def test_the_size_at_which_the_baseline_collapsed_is_named_and_gives_no_multiplier(tmp_path, uniform):
    runs = pd.read_csv(LADDER)[["variant", "size", "seed", "flops", "loss"]]
    foreign = uniform and saved(runs.assign(loss=runs.loss.mask(runs.loss > 5, uniform)), tmp_path / "foreign.csv")
    result = analysis.fit(foreign or LADDER)
    assert "PreNorm is unstable: 4 of its 20 runs collapsed to the uniform loss, at size 13x20" in text_of(result)
    found = result.to_dict()["multipliers"]["block"]
    assert [size["size"] for size in found["per_size"]] == ["12x16", "14x24", "16x28", "17x32"]
    without = analysis.fit(saved(runs[runs["size"] != "13x20"], tmp_path / "without.csv"))
    assert found["value"] == pytest.approx(without.multipliers.value["block"])


@pytest.mark.parametrize("loss", [math.inf, 11.0], ids=["diverged", "collapsed"])
@pytest.mark.parametrize(
    ("unstable", "gain", "verdict"),
    [("block", 1.5, "unstable"), ("block", 0.6, "worse"), ("prenorm", 1.5, "better"), ("prenorm", 0.6, "inconclusive")],
)
def test_survivors_give_their_own_side_no_favourable_verdict(tmp_path, loss, unstable, gain, verdict):
    study = invented.InventedStudy(tmp_path)
    for place in itertools.product(invented.SEED_NOISE, invented.PARAMS, range(3)):
        own_loss = loss if place == (unstable, "m", 0) else invented.planted_loss(*place, gain)
        study.add(*place, own_loss, **invented.timed(*place))
    result = analysis.fit(study.write())
    found = result.to_dict()
    assert found["multipliers"]["block"]["wall_clock"]["verdict"] == verdict
    assert verdicts_in(found) == {verdict}
    assert "is unstable: 1 of its 12 runs" in text_of(result)


def test_an_unstable_variant_helps_from_no_depth(tmp_path):
    runs = studies.shapes({"prenorm": {2: 2.0, 4: 2.0}, "block": {2: 1.8, 4: 1.8}})
    assert studies.fit(runs, tmp_path).to_dict()["depths"]["helps_from"] == {"block": "d2"}
    runs.loc[runs.index[-1], ["loss", "status"]] = (np.nan, "diverged")
    found = studies.fit(runs, tmp_path).to_dict()
    assert found["depths"]["helps_from"] == {"block": None}
    assert verdicts_in(found) == {"unstable"}


def test_runs_that_are_too_short_to_have_learned_have_not_collapsed(tmp_path):
    rows = [
        {"variant": variant, "seed": seed, "params": 1000, "tokens": tokens, "loss": loss + seed / 100}
        for variant, losses in {"prenorm": (5.5, 4.6, 2.0), "block": (5.6, 5.5, 2.1)}.items()
        for tokens, loss in zip((100, 1000, 10_000), losses, strict=True)
        for seed in range(2)
    ]
    assert studies.fit(pd.DataFrame(rows), tmp_path).to_dict()["unstable"] == {}


def test_a_pilots_noise_leaves_out_an_unstable_variant(tmp_path):
    runs = pd.read_csv(LEAGUE).query("variant != 'postnorm'")
    stable = pilot_noise(saved(runs.query("variant != 'muddformer'"), tmp_path / "stable.csv"))
    assert pilot_noise(saved(runs, tmp_path / "all.csv")) == stable
