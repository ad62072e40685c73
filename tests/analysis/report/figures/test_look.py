import itertools

import matplotlib
import numpy as np
import pytest
from matplotlib.colors import rgb_to_hsv, to_hex, to_rgb

from analysis.report.figures.inspection_plots import of_collapse, of_runs
from analysis.report.figures.style import Look
from attnres_jax.base.catalogue import BUILT_IN_SCHEMES
from tests.analysis.report import studies
from tests.analysis.report.studies import TWENTY_ONE, draw


def legend_of(figure):
    (legend,) = figure.legends
    entries = zip(legend.get_texts(), legend.legend_handles, strict=True)
    return {text.get_text(): to_hex(handle.get_color()) for text, handle in entries}


def test_a_variant_has_its_colour_and_name_whatever_else_is_in_the_report(tmp_path):
    one = studies.fit(studies.ladder(["prenorm", "mhc_lite", "mine"], seeds=1), tmp_path)
    other = studies.fit(studies.ladder(["mine", "yours", "hc", "mhc_lite"], seeds=1), tmp_path, baseline="mine")
    first = legend_of(draw(one, "residuals"))
    second = legend_of(draw(other, "residuals"))
    assert list(first) == ["PreNorm", "mHC-lite", "mine"]
    assert [first[name] for name in ("mHC-lite", "mine")] == [second[name] for name in ("mHC-lite", "mine")]


def test_no_two_variants_look_alike():
    variants = {*BUILT_IN_SCHEMES, *TWENTY_ONE}
    look = Look(variants)
    assert len({to_hex(look.colour(variant)) for variant in variants}) == len(variants)


def test_names_that_differ_only_at_their_end_get_distant_colours_and_other_markers():
    for stem in ("gate_", "v", "block_s", "ours-"):
        look = Look([])
        for one, other in itertools.combinations([look.marks(stem + end) for end in "123"], 2):
            assert np.linalg.norm(np.subtract(to_rgb(one["color"]), to_rgb(other["color"]))) > 0.3
            assert one["marker"] != other["marker"]


def test_the_users_colour_cycle_colours_the_built_in_schemes():
    with matplotlib.rc_context({"axes.prop_cycle": matplotlib.cycler(color=["red", "green"])}):
        assert [Look([]).colour(variant) for variant in ("prenorm", "block")] == ["red", "green"]


def test_chosen_names_and_colours_reach_every_kind_of_figure(paper):
    choices = {"names": {"block": "Ours"}, "colours": {"block": "#123456"}}
    figures = [
        paper.figures(**choices)["paired_gaps"],
        of_runs(studies.inspections(studies.TWO, blocks=2), **choices)["dropped_sublayers"],
        of_collapse(studies.collapse_experiment(studies.TWO), **choices)["collapse_schemes"],
    ]
    for figure in figures:
        assert legend_of(figure)["Ours"] == "#123456"
        assert "#123456" in [to_hex(line.get_color()) for line in figure.axes[0].lines]


def test_names_stay_text_in_a_legend(awkward):
    shown = [name.replace(r"\$", "$") for name in legend_of(draw(awkward, "residuals"))]
    assert shown == ["PreNorm", "Block AttnRes", *studies.AWKWARD_NAMES]


def test_no_name_of_ones_own_gets_the_hue_of_block_or_full():
    look = Look([])
    taken = [rgb_to_hsv(to_rgb(look.colour(variant)))[0] for variant in ("block", "full")]
    for name in ["lookahead", *(f"scheme_{number}" for number in range(300))]:
        hue = rgb_to_hsv(to_rgb(look.colour(name)))[0]
        assert min(abs((hue - other + 0.5) % 1 - 0.5) for other in taken) > 1 / 12


@pytest.mark.parametrize(("last", "featured"), [("mine", "mine"), ("full_at_main_rate", "Block AttnRes")])
def test_the_callout_features_a_scheme_of_ones_own(last, featured, tmp_path):
    result = studies.fit(studies.ladder(["prenorm", "block", last]), tmp_path)
    (callout,) = [text.get_text() for text in draw(result, "loss_vs_compute").axes[0].texts if text.get_text()]
    assert callout.splitlines()[0] == featured
