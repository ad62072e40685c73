import numpy as np
import pytest

import analysis
from tests.analysis.report import studies
from tests.analysis.report.studies import draw
from tests.support.helpers import ROOT


def ends_of_bars(container, axis):
    return [segment[:, axis] for segment in container.lines[2][0].get_segments()]


def test_the_gaps_are_drawn_with_the_intervals_of_the_table(cpu_study):
    drawn = draw(cpu_study, "paired_gaps").axes[0].containers
    for container, gaps in zip(drawn, cpu_study.to_dict()["gaps"].values(), strict=True):
        np.testing.assert_allclose(ends_of_bars(container, 1), [[gap["low"], gap["high"]] for gap in gaps])


def test_a_multiplier_by_size_is_drawn_with_its_interval_or_not_at_all(cpu_study, paper):
    (drawn,) = draw(cpu_study, "multiplier_vs_compute").axes[0].containers
    by_size = cpu_study.to_dict()["multipliers"]["block"]["per_size"]
    np.testing.assert_allclose(ends_of_bars(drawn, 1), [[size["low"], size["high"]] for size in by_size])
    with_one_seed = draw(paper, "multiplier_vs_compute").axes[0]
    assert [line for line in with_one_seed.lines if line.get_marker() != "None"] == []


@pytest.fixture(scope="module")
def short_panels():
    """Four panels in a row, with multipliers from 0.6 to 1.4 over a baseline that is not PreNorm."""
    figure = draw(analysis.fit(ROOT / "experiments/results/modern"), "multiplier_vs_compute")
    figure.draw_without_rendering()
    return figure


def test_a_short_axis_of_multipliers_has_a_number_on_each_side_of_one(short_panels):
    numbers = short_panels.axes[0].get_yticks()
    assert min(numbers) < 1 < max(numbers)


def test_an_axis_of_multipliers_names_the_baseline(short_panels):
    assert "Depth-scaled" in short_panels.get_supylabel() + short_panels.axes[0].get_ylabel()


def test_an_ablation_ranks_its_gaps(tmp_path):
    result = studies.ablation_study(["prenorm", "block", "full", "hc"], tmp_path)
    figures = result.figures()
    assert list(figures) == ["ablation"]
    gaps = sorted((gap for (gap,) in result.to_dict()["gaps"].values()), key=lambda gap: gap["value"])
    drawn = [ends_of_bars(container, 0)[0] for container in figures["ablation"].axes[0].containers]
    np.testing.assert_allclose(drawn, [[gap["low"], gap["high"]] for gap in gaps])


@pytest.mark.parametrize(("last_gain", "scale"), [(0.7, "linear"), (1e-7, "symlog")])
def test_a_gap_that_dwarfs_the_others_leaves_them_room(tmp_path, last_gain, scale):
    variants = ["prenorm", "block", "full", "hc", "mhc", "postnorm"]
    runs = studies.ladder(variants, sizes=1, gains=[1, 1.3, 1.2, 1.1, 0.8, last_gain])
    result = studies.fit(runs, tmp_path)
    (axes,) = draw(result, "ablation").axes
    assert axes.get_xscale() == scale
    assert ("logarithmic beyond" in " ".join(axes.get_xlabel().split())) == (scale == "symlog")

    gaps = sorted(gap["value"] for (gap,) in result.to_dict()["gaps"].values())
    to_share_of_width = axes.transScale + axes.transLimits
    shares = [to_share_of_width.transform((gap, 0))[0] for gap in gaps]
    assert 0 < shares[0] < shares[-1] < 1
    assert shares[-2] - shares[0] > 0.1
