import numpy as np

from tests.analysis.report import studies
from tests.analysis.report.studies import draw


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


def test_an_ablation_ranks_its_gaps(tmp_path):
    result = studies.ablation_study(["prenorm", "block", "full", "hc"], tmp_path)
    figures = result.figures()
    assert list(figures) == ["ablation"]
    gaps = sorted((gap for (gap,) in result.to_dict()["gaps"].values()), key=lambda gap: gap["value"])
    drawn = [ends_of_bars(container, 0)[0] for container in figures["ablation"].axes[0].containers]
    np.testing.assert_allclose(drawn, [[gap["low"], gap["high"]] for gap in gaps])
