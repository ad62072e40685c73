"""Do the intervals cover? `pytest tests/test_coverage.py -s` prints the figures of docs/statistics.md."""

import numpy as np
import pytest

from analysis.compare.multiplier import along_compute, compare
from analysis.fits import fit_power
from tests.support.simulation import FLOPS, simulate

STUDIES = 2000
pytestmark = pytest.mark.slow


def arms(study):
    study = study.assign(cell=study["size"])
    return study[study.variant == "prenorm"], study[study.variant == "block"]


def run_studies(count, planted, **design):
    random = np.random.default_rng(0)
    found = [compare(*arms(simulate(random, planted, **design)), "flops") for _ in range(count)]
    covered = np.mean([one.estimate.low <= planted <= one.estimate.high for one in found])
    decided = np.mean([one.verdict != "inconclusive" for one in found])
    print(f"\nplanted {planted}, {design}: covered {covered:.1%}, a verdict in {decided:.1%}")
    return covered, decided


@pytest.mark.parametrize("seeds", [1, 3])
@pytest.mark.parametrize("planted", [1.0, 1.25])
def test_the_pooled_interval_covers(planted, seeds):
    covered, decided = run_studies(STUDIES, planted, seeds=seeds)
    assert 0.93 <= covered <= 0.98
    assert decided <= 0.08 if planted == 1 else decided > 0.9


def test_seeds_do_not_hide_a_size_that_is_badly_tuned():
    covered, _ = run_studies(1000, 1.0, seeds=3, run_noise=0.001, tuning_noise=0.005)
    assert 0.93 <= covered <= 0.98


def test_the_band_and_the_unpaired_interval_cover():
    random, band, unpaired = np.random.default_rng(0), [], []
    for _ in range(500):
        at = along_compute(*map(fit_power, arms(simulate(random))), FLOPS[-1:]).iloc[0]
        band.append(at.low <= 1.25 <= at.high)
        base, variant = arms(simulate(random))[0], arms(simulate(random, flops=1.4 * FLOPS))[1]
        estimate = compare(base, variant.assign(cell=variant.cell + "b"), "flops").estimate
        unpaired.append(estimate.low <= 1.25 <= estimate.high)
    print(f"\nband at the largest size {np.mean(band):.1%}, unpaired {np.mean(unpaired):.1%}")
    assert 0.92 <= np.mean(band) <= 0.99
    assert 0.92 <= np.mean(unpaired) <= 0.99
