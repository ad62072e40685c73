"""Do the intervals cover? This is a quick form of the table in docs/explanations/statistics.md."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import analysis
from analysis.compare.multiplier import estimate_multiplier
from analysis.compare.pairs import VariantRuns
from tests.support.branch_simulation import law
from tests.support.simulation import ALPHA, FLOPS, SITUATIONS, Situation, as_table, measure

STUDIES = 100
# A coverage of 93% falls short of this in one draw of a thousand. The full table holds the rates themselves.
LEAST_COVERED = stats.binom.ppf(0.001, STUDIES, 0.93) / STUDIES


@pytest.mark.parametrize("name", [name for name in SITUATIONS if "checkpoints" not in name])
def test_the_intervals_cover_and_no_effect_seldom_gets_a_verdict(name):
    situation = SITUATIONS[name]
    shares = measure(situation, STUDIES)
    assert shares.covers >= LEAST_COVERED
    assert shares.at_largest >= LEAST_COVERED
    if situation.seeds > 1 and not situation.tuning_noise:
        assert shares.worst_size >= LEAST_COVERED
    if "no effect" in name.lower():
        assert shares.verdict <= 1 - LEAST_COVERED
    elif "Falling" in name:
        assert shares.trend >= 0.8
    else:
        assert shares.verdict >= 0.95


def test_checkpoints_of_one_run_get_no_interval():
    shares = measure(SITUATIONS["12 checkpoints of one run, no effect"], 3)
    assert "covers" not in shares
    assert shares.verdict == 0


def test_the_unpaired_interval_covers():
    random = np.random.default_rng(0)
    covered = []
    for _ in range(STUDIES):
        baseline, _ = Situation(seeds=1).draw(random)
        _, variant = Situation(seeds=1, flops=1.4 * FLOPS).draw(random)
        renamed = VariantRuns([f"other {size}" for size in variant.size], *variant[1:])
        estimate = estimate_multiplier(baseline, renamed).estimate
        covered.append(estimate.low <= 1.25 <= estimate.high)
    assert np.mean(covered) >= LEAST_COVERED


def test_the_simulation_measures_what_fit_reports(tmp_path):
    sides = SITUATIONS["A shared seed effect, no effect"].draw(np.random.default_rng(0))
    as_table(*sides).to_csv(tmp_path / "runs.csv", index=False)
    reported = analysis.fit(tmp_path / "runs.csv").to_dict()["multipliers"]["block"]
    simulated = estimate_multiplier(*sides)
    assert [reported[key] for key in ("value", "low", "high")] == pytest.approx(simulated.estimate[:3], rel=1e-5)
    assert reported["verdict"] == simulated.verdict


def test_two_seeds_that_show_a_shared_effect_have_one_degree_of_freedom():
    baseline, variant = Situation(1.0, seeds=2, size_noise=0, run_noise=0).draw(np.random.default_rng(0))
    log_multipliers = np.repeat([0.1, 0.14], len(FLOPS))
    found = estimate_multiplier(baseline, variant._replace(loss=variant.loss * np.exp(-ALPHA * log_multipliers)))
    expected = stats.ttest_1samp([0.1, 0.14], 0).confidence_interval()
    assert np.log(found.estimate[1:3]) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("overhead", [1, 1.25])
def test_a_lopsided_grid_gives_the_planted_multiplier_in_every_cell(tmp_path, overhead):
    rows = []
    for params, tokens in itertools.product([5e7, 1e8, 2e8], [1e9, 4e9, 16e9, 64e9]):
        for variant, gain, cost in (("prenorm", 1, 1), ("block", 1.25, overhead)):
            loss = law(params * gain**0.5, tokens * gain**0.5)
            rows.append([variant, params, tokens, 6 * params * tokens * cost, loss, f"{variant} {params} {tokens}"])
    pd.DataFrame(rows, columns=["variant", "params", "tokens", "flops", "loss", "run"]).to_csv(tmp_path / "grid.csv")
    found = analysis.fit(tmp_path / "grid.csv").to_dict()["multipliers"]["block"]
    assert found["value"] == pytest.approx(1.25 / overhead, rel=0.005)
    assert [size["value"] for size in found["per_size"]] == pytest.approx([1.25 / overhead] * 12, rel=0.02)
    assert found["verdict"] == ("better" if overhead == 1 else "inconclusive")
