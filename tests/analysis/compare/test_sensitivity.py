import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import analysis
from analysis.compare.trial_summary import TrialSummary, rate_sensitivity
from tests.analysis import invented
from tests.analysis.report.printed import read_tables


def sensitivity(rates, losses):
    points = pd.DataFrame({"variant": "a", "size": "s", "lr": map(str, rates), "loss": losses, "noise": 0.01})
    points = points.assign(diverged=points.loss.isna(), is_chosen=points.loss == points.loss.min())
    return rate_sensitivity(TrialSummary(["lr"], points, {}, []), "a")


@given(bend=st.floats(0.001, 0.5), best=st.floats(-0.5, 0.5), step=st.sampled_from([0.25, 0.5, 1, 2]))
def test_it_is_the_cost_of_doubling_the_best_rate_on_any_grid(bend, best, step):
    doublings = step * np.arange(-4, 5)
    found = sensitivity(0.02 * 2.0**doublings, 2 + bend * (doublings - best) ** 2)
    assert found.value == pytest.approx(bend)


def test_three_rates_give_half_the_second_difference_and_far_ones_do_not_count():
    found = sensitivity([0.005, 0.01, 0.02, 0.04, 0.08], [3.0, 2.03, 2.0, 2.05, math.nan])
    assert found.value == pytest.approx(0.04)
    assert found.high - found.value == pytest.approx(1.96 * 0.01 * math.sqrt(1.5), rel=1e-3)


def test_a_choice_on_the_edge_has_none():
    assert math.isnan(sensitivity([0.01, 0.02, 0.04], [2.0, 2.1, 2.3]).value)


def test_a_study_prints_the_sensitivities_the_diverged_trials_and_its_choices(tmp_path):
    tables = read_tables(analysis.fit(invented.tuned_study(tmp_path)).summary())
    assert tables["Sensitivity"].loc["PreNorm", "loss"].startswith("+0.025 (")
    assert tables["Sensitivity"].loc["Block AttnRes"].tolist() == ["unstable", "2"]
    chosen = tables["Values that tuning chose"].loc["PreNorm"]
    assert chosen.lr.tolist() == ["0.01"] * 4
    assert chosen["lr from"].tolist() == ["trials", "trials", "other sizes", "other sizes"]
    assert set(chosen[invented.DECAY]) == {"0.1"}
