"""Studies with horizons, whose branches share their trunk's noise."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import analysis
from analysis.compare.horizons import estimate_length_trend
from analysis.compare.multiplier import estimate_multiplier
from tests.analysis import invented
from tests.analysis.sources.support import saved, tables_of, without_places
from tests.support import branch_simulation
from tests.support.branch_simulation import HORIZONS, LAW, SITUATIONS, Branching

GAINS = {10: 1.4, 20: 1.25, 40: 1.1}
STUDIES = 100
# A coverage of 93% falls short of this in one draw of a thousand. The table in the docs holds the rates themselves.
LEAST_COVERED = stats.binom.ppf(0.001, STUDIES, 0.93) / STUDIES


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return invented.branched_study(tmp_path_factory.mktemp("branched"), GAINS)


@pytest.fixture(scope="module")
def result(folder):
    return analysis.fit(folder)


def test_each_horizon_has_its_multiplier_and_the_longest_is_the_headline(result):
    found = result.to_dict()
    block = found["horizons"]["variants"]["block"]
    assert {one["horizon"]: one["multiplier"]["value"] for one in block["by_horizon"]} == pytest.approx(GAINS, rel=1e-3)
    assert found["multipliers"]["block"]["value"] == pytest.approx(1.1, rel=1e-3)
    assert block["per_doubling"]["value"] == pytest.approx((1.1 / 1.4) ** 0.5, rel=1e-3)
    assert (found["horizons"]["main"], block["sign"]) == (40, -1)
    assert "That is at 40 tokens per parameter. The multiplier falls" in " ".join(result.summary().split())
    assert len(result.runs) == 72


def test_the_law_in_parameters_and_tokens_is_found(result):
    found = result.to_dict()["horizons"]["laws"]["prenorm"]
    assert {name: found[name] for name in LAW} == pytest.approx(LAW, rel=1e-3)


def test_each_branch_is_a_row_and_the_tables_give_the_same_result(folder, result, tmp_path):
    table = pd.read_csv(tables_of(folder, tmp_path) / "results.csv")
    assert set(table.groupby("trunk").horizon.agg(tuple)) == {(10, 20, 40)}
    assert without_places(analysis.fit(tmp_path / "results.csv")) == without_places(result)


def test_a_filter_chooses_the_horizon(folder):
    assert analysis.fit(folder, where="horizon == 10").multipliers.value["block"] == pytest.approx(1.4, rel=1e-3)


def test_a_lost_branch_is_not_made_up_for_by_a_shorter_one(tmp_path):
    lost = ("block", "m", 0, 40)
    folder = invented.branched_study(tmp_path, GAINS, models=("s", "m", "l"), is_missing=lambda *place: place == lost)
    found = analysis.fit(folder).to_dict()
    assert {gap["size"]: gap["pairs"] for gap in found["gaps"]["block"]} == {"s@40": 3, "m@40": 2, "l@40": 3}
    assert [one["lost_pairs"] for one in found["horizons"]["variants"]["block"]["by_horizon"]] == [0, 0, 1]
    assert found["horizons"]["laws"]["block"]["intervals"]["beta"] == [None, None]


def test_the_branches_of_one_size_give_gaps_and_no_multiplier(tmp_path):
    result = analysis.fit(invented.branched_study(tmp_path, GAINS, models=("s",)))
    assert result.multipliers.empty
    assert any("No L(N, D)" in note for note in result.notes)
    assert all(f"s@{horizon}" in result.summary() for horizon in GAINS)


def test_the_trend_of_one_seed_is_students_interval_over_the_trunks():
    # The noise is the variant's alone, so the baseline's curve is exact and adds nothing to the interval.
    exact = Branching(1.0, seeds=1, size_noise=0, trunk_noise=0, branch_noise=0)
    baseline = exact.draw(np.random.default_rng(0))[0]
    variant = baseline + 0.003 * np.random.default_rng(0).normal(size=baseline.shape)
    found = {
        horizon: estimate_multiplier(exact.runs_of(baseline, [index]), exact.runs_of(variant, [index]))
        for index, horizon in enumerate(HORIZONS)
    }
    by_size = np.log([[one.value for one in multiplier.per_size.values()] for multiplier in found.values()])
    slopes = np.polyfit(np.log2(HORIZONS), by_size, 1)[0]
    expected = stats.ttest_1samp(slopes, 0).confidence_interval()
    assert np.log(estimate_length_trend(found).per_doubling[1:3]) == pytest.approx(expected, rel=1e-3)

    # The slope through three doublings is half the difference of the ends, whose independent errors add in squares.
    unsure = {
        horizon: dataclasses.replace(one, evidence=dataclasses.replace(one.evidence, slope_margin=0.1))
        for horizon, one in found.items()
    }
    trend = np.log(estimate_length_trend(unsure).per_doubling[:3])
    assert trend[2] - trend[0] == pytest.approx(np.hypot(np.ptp(expected) / 2, 0.1 / np.sqrt(2)), rel=1e-3)


@pytest.mark.parametrize(
    "name", [name if "drifts" in name else pytest.param(name, marks=pytest.mark.slow) for name in SITUATIONS]
)
def test_the_intervals_cover_although_branches_share_a_trunk(name):
    shares = branch_simulation.measure(SITUATIONS[name], STUDIES)
    assert shares.worst_horizon >= LEAST_COVERED
    assert shares.trend_covers >= LEAST_COVERED
    if "Falling" in name:
        assert shares.trend_named >= 0.8


def test_to_take_branches_for_sizes_would_not_cover():
    assert branch_simulation.coverage_if_independent(SITUATIONS["No effect, one seed"], STUDIES) < LEAST_COVERED


@pytest.mark.slow
def test_the_simulation_measures_what_fit_reports(tmp_path):
    situation = SITUATIONS["Falling from 1.4 to 1.1"]
    sides = situation.draw(np.random.default_rng(0))
    table = pd.concat([situation.table(sides[0], "prenorm"), situation.table(sides[1], "block")])
    reported = analysis.fit(saved(table, tmp_path / "results.csv")).to_dict()["horizons"]["variants"]["block"]
    simulated = {
        horizon: estimate_multiplier(*(situation.runs_of(losses, [index]) for losses in sides))
        for index, horizon in enumerate(HORIZONS)
    }
    assert list(reported["per_doubling"].values()) == pytest.approx(estimate_length_trend(simulated).per_doubling[:3])
    lows = [one["multiplier"]["low"] for one in reported["by_horizon"]]
    assert lows == pytest.approx([one.estimate.low for one in simulated.values()])
