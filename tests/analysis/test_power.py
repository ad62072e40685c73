"""The forecast of what a study could detect, held to the estimator that will judge the study."""

import dataclasses
import math

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

from analysis.power import Noise, forecast, pilot_noise
from attnres_jax import UserError
from tests.analysis.sources.support import CASES, saved
from tests.support import power_simulation
from tests.support.power_simulation import DESIGNS, noise_of, power, stated
from tests.support.simulation import FLOPS, Situation, as_table

STUDIES = 200
# A power of 80% falls short of this in one draw of a thousand. The table in the docs holds the rates themselves.
LEAST_POWER = stats.binom.ppf(0.001, STUDIES, 0.8) / STUDIES


@pytest.mark.parametrize(
    "name", [name if "variants" in name else pytest.param(name, marks=pytest.mark.slow) for name in DESIGNS]
)
def test_the_stated_seeds_reach_their_power_and_are_not_far_too_many(name):
    design = DESIGNS[name]
    seeds = stated(design).seeds_needed["1.1"]
    assert power(design, 1.1, seeds, STUDIES) >= LEAST_POWER
    assert power(design, 1.1, math.ceil(seeds / 3), STUDIES // 2) < 0.8


@pytest.mark.slow
@pytest.mark.parametrize("name", DESIGNS)
def test_the_detectable_multiplier_is_detected(name):
    design = DESIGNS[name]
    assert LEAST_POWER <= power(design, stated(design).detectable, design.seeds, STUDIES) < 0.95


@pytest.mark.slow
def test_the_seeds_that_small_pilots_call_for_reach_their_power():
    design = DESIGNS["5 sizes, 0.015 nats"]
    outcome = power_simulation.power_after_pilots(design, dataclasses.replace(design, flops=FLOPS[::2], seeds=2), 30)
    assert outcome.power.min() >= 0.65


def test_at_one_size_it_is_the_power_of_a_paired_t_test():
    seeds = 6
    critical = stats.t.ppf(1 - 0.025 / 3, seeds - 1)
    noncentrality = optimize.brentq(lambda shift: stats.nct.sf(critical, seeds - 1, shift) - 0.8, 0, 10)
    found = forecast(Noise.stated(0.005), FLOPS[:1], seeds, comparisons=3)
    in_nats = math.log(found.detectable) * found.slope
    assert in_nats == pytest.approx(noncentrality * 0.005 * math.sqrt(2 / seeds), rel=0.01)
    assert "fewer than three sizes" in found.describe()


def test_a_study_that_can_detect_nothing_says_so():
    assert "cannot be expected to give a verdict" in forecast(Noise.stated(0.005), FLOPS[:1], 1, 1).describe()
    badly_tuned = forecast(Noise(pair=0.001, slope=0.1, misfit=0.001, of_size=0.01), FLOPS, 3, 1)
    assert badly_tuned.seeds_needed["1.1"] is None
    assert "no number of seeds would do" in badly_tuned.describe()


def test_a_pilot_shows_each_part_of_the_noise():
    many_sizes = np.geomspace(FLOPS[0], FLOPS[-1], 60)
    pilot = Situation(seeds=60, flops=many_sizes, run_noise=0.005, tuning_noise=0.003, seed_noise=0.002)
    noise = noise_of(pilot.draw(np.random.default_rng(0)))
    assert noise.pair == pytest.approx(0.005 * math.sqrt(2), rel=0.05)
    assert (noise.of_size, noise.of_seed) == pytest.approx((0.003 * math.sqrt(2), 0.002 * math.sqrt(2)), rel=0.3)
    assert noise.slope == pytest.approx(0.057 * pilot.curve(many_sizes).mean(), rel=0.1)


def test_a_pilot_is_read_from_a_table_of_pairs_or_of_one_variant(tmp_path):
    table = pd.read_csv(CASES / "one_size.csv")
    by_seed = table.pivot(index="seed", columns="architecture", values="mean_nll")
    paired = pilot_noise(CASES / "one_size.csv")
    assert (paired.pair, paired.dof) == (pytest.approx(by_seed.diff(axis=1).iloc[:, 1].std()), 2)
    assert paired.is_papers_slope
    alone = pilot_noise(saved(table[table.architecture == "baseline"], tmp_path / "alone.csv"))
    assert alone.pair == pytest.approx(math.sqrt(2) * by_seed.baseline.std())


def test_a_pilot_without_noise_and_an_impossible_noise_are_refused(tmp_path):
    two_sizes = as_table(*Situation(seeds=1, flops=FLOPS[:2]).draw(np.random.default_rng(0)))
    with pytest.raises(UserError, match="too small a pilot"):
        pilot_noise(saved(two_sizes, tmp_path / "pilot.csv"))
    for nats in (0, -1, math.inf, math.nan):
        with pytest.raises(UserError, match="positive number of nats"):
            Noise.stated(nats)
