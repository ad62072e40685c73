"""A verdict in time rests on like conditions and enough steps, or is given nowhere."""

import pytest

import analysis
from attnres_jax.records.run import UNOPTIMISED
from tests.analysis import invented
from tests.analysis.report.printed import read_tables
from tests.analysis.sources.support import CASES, tables_of


def study_with(folder, of_block, of_all=None):
    """Block has the baseline's law, so that its true multiplier in time is 1 over its slowdown."""

    def measured(variant, model, seed):
        return invented.timed(variant, model, seed, **(of_all or {}), **(of_block if variant == "block" else {}))

    return invented.plain_study(folder, measured, gain=1)


def assert_untimed(result, cause):
    assert result.to_dict()["multipliers"]["block"]["wall_clock"] is None
    assert "wall_clock_value" not in result.multipliers
    (sentence,) = [part for part in result.summary().split("\n\n") if "no verdict in wall-clock time" in part]
    assert cause in " ".join(sentence.split())
    assert "wall-clock" not in result.to_latex() + result.summary().replace(sentence, "")


@pytest.mark.parametrize("load", [1.0, 1.08, 0.93])
def test_a_planted_slowdown_is_found_net_of_a_small_difference_in_load(tmp_path, load):
    study = study_with(tmp_path, {"slowdown": 1.5, "load": load})
    for source in (study, tables_of(study, tmp_path / "tables")):
        result = analysis.fit(source)
        found = result.to_dict()["multipliers"]["block"]
        assert found["wall_clock"]["value"] == pytest.approx(found["value"] / 1.5, rel=1e-6)
        assert found["wall_clock"]["verdict"] == "worse"
        assert "no verdict in wall-clock time" not in result.summary()


@pytest.mark.parametrize(
    ("of_block", "of_all", "cause"),
    [
        ({"load": 2.0}, {}, "speed differed"),
        ({"load": 0.8}, {}, "speed differed"),
        ({"setups": ["a chip, other flags"]}, {}, "same compiler settings"),
        ({"shares": ["2 x a chip"]}, {}, "same hardware"),
        ({}, {"setups": ["a chip", "resumed on another"]}, "same hardware"),
        ({}, {"setups": [UNOPTIMISED]}, "without optimisation"),
        ({}, {"steps": 99}, "fewer than 100 steps"),
        ({"setups": []}, {}, "does not record"),
    ],
)
def test_unlike_or_unfit_conditions_give_no_verdict(tmp_path, of_block, of_all, cause):
    assert_untimed(analysis.fit(study_with(tmp_path, of_block, of_all)), cause)


def test_a_table_without_the_conditions_gives_no_verdict_and_no_ratio():
    assert_untimed(analysis.fit(CASES / "collapsed_ladder.csv"), "does not record")
    assert "time ratio" not in analysis.fit(CASES / "collapsed_league.csv").summary()


def test_each_size_may_have_a_share_of_its_own(tmp_path):
    study = invented.plain_study(tmp_path, lambda *place: invented.timed(*place, shares=[f"chips for {place[1]}"]))
    assert analysis.fit(study).to_dict()["multipliers"]["block"]["wall_clock"]["verdict"] == "better"


def test_at_one_size_the_costs_give_the_ratio_of_the_times(tmp_path):
    result = analysis.fit(study_with(tmp_path, {"slowdown": 1.5, "load": 1.05}), where="size == m")
    assert read_tables(result.summary())["Cost of a run"]["time ratio"].tolist() == ["1.00", "1.50"]


@pytest.mark.parametrize(
    "is_loaded",
    [
        lambda *place: place == ("block", "m", 0),
        lambda variant, model, seed: model == "xl",
        lambda variant, model, seed: (variant, model) in [("block", "s"), ("prenorm", "xl")],
    ],
    ids=["one run", "one size", "each variant at one size"],
)
def test_heavy_load_that_the_means_hide_gives_no_verdict(tmp_path, is_loaded):
    study = invented.plain_study(tmp_path, lambda *place: invented.timed(*place, load=2 if is_loaded(*place) else 1))
    assert_untimed(analysis.fit(study), "speed differed")
