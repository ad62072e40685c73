"""Do the intervals cover? This is a quick form of the table in docs/explanations/statistics.md."""

import numpy as np
import pytest
from scipy import stats

import analysis
from analysis.compare.multiplier import estimate_multiplier
from analysis.compare.pairs import VariantRuns
from tests.support.simulation import FLOPS, SITUATIONS, Situation, as_table, measure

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
