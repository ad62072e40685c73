import re

import numpy as np
import pytest

from tests.analysis.report import layout, studies
from tests.analysis.report.studies import draw
from tests.support.simulation import ALPHA, exact


def test_the_bracket_spans_the_multiplier_at_equal_loss(tmp_path):
    bracket = draw(studies.fit(exact(1.4), tmp_path), "loss_vs_compute").axes[0].texts[0]
    assert bracket.xyann[0] / bracket.xy[0] == pytest.approx(1.4)
    assert bracket.xyann[1] == bracket.xy[1]


@pytest.mark.parametrize("width", [3.25, 6.75])
def test_a_gap_of_one_percent_can_be_seen(width, tmp_path):
    # Over four decades the loss falls by 40%, so the curves themselves lie a hair apart.
    runs = exact(0.99 ** (-1 / ALPHA), flops=np.geomspace(1e17, 1e21, 5))
    figure = draw(studies.fit(runs, tmp_path), "loss_vs_compute", width=width)
    assert layout.faults(figure) == []
    relative = figure.axes[1]
    (drawn,) = relative.containers
    assert drawn.lines[0].get_ydata().tolist() == pytest.approx([-1] * 5)
    (_, level), (_, point) = relative.transData.transform([(1e19, 0), (1e19, -1)])
    assert (level - point) / figure.dpi > 0.5


def test_the_relative_panel_charges_a_variant_for_its_flops(tmp_path):
    runs = exact(1.0)
    runs.loc[runs.variant == "block", "flops"] *= 1.2
    (drawn,) = draw(studies.fit(runs, tmp_path), "loss_vs_compute").axes[1].containers
    assert drawn.lines[0].get_ydata().tolist() == pytest.approx([100 * (1.2**ALPHA - 1)] * 5)


def test_every_multiplier_in_the_main_figure_has_its_interval(cpu_study):
    text = " ".join(text.get_text() for text in layout.drawn_texts(draw(cpu_study, "loss_vs_compute")))
    shown = re.findall(r"(\d\.\d\d)\N{MULTIPLICATION SIGN}(?: \((\S+) to (\S+)\))?", text)
    rows = cpu_study.multipliers
    expected = [*rows[["value", "low", "high"]].to_numpy(), rows.loc["block", ["at_value", "at_low", "at_high"]]]
    assert sorted(shown) == sorted(tuple(f"{number:.2f}" for number in row) for row in expected)


def test_many_variants_are_ranked_with_their_intervals_in_the_main_figure(twenty_one):
    figure = draw(twenty_one, "loss_vs_compute", width=3.25)
    assert layout.faults(figure) == []
    ranked = figure.axes[1]
    expected = twenty_one.multipliers.sort_values("value", ascending=False)
    bars = [container.lines[2][0].get_segments()[0] for container in ranked.containers]
    np.testing.assert_allclose([bar[:, 0] for bar in bars], expected[["low", "high"]])
    assert [bar[0, 1] for bar in bars] == sorted(ranked.get_yticks()) and ranked.yaxis_inverted()
    labels = [label.get_text() for label in ranked.get_yticklabels()]
    assert labels.index("Block AttnRes") == list(expected.index).index("block")
