"""No figure has text that overlaps or is cut off, at a column's width or a page's."""

import matplotlib
import pytest
from matplotlib.figure import Figure

import analysis
from analysis.report.figures.gallery import FIGURES
from analysis.report.figures.inspection_plots import OF_RUNS, of_collapse, of_runs
from tests.analysis.report import layout, studies
from tests.analysis.report.studies import LONG_NAME, TWENTY_ONE, TWO

COLUMN, PAGE = 3.25, 6.75
WIDTHS = pytest.mark.parametrize("width", [COLUMN, PAGE])
# The narrow column is the hard case, so only the usual number of variants is also drawn on a page.
FOUR = [*TWO, "full", LONG_NAME]
LAYOUTS = pytest.mark.parametrize(
    ("variants", "width"),
    [(TWO, COLUMN), (FOUR, COLUMN), (FOUR, PAGE), (TWENTY_ONE, COLUMN)],
    ids=lambda value: len(value) if isinstance(value, list) else value,
)


def assert_legible(figures, width):
    assert {figure.get_figwidth() for figure in figures.values()} == {width}
    assert {name: found for name, figure in figures.items() if (found := layout.faults(figure))} == {}


def test_the_check_finds_each_kind_of_fault():
    figure = Figure(figsize=(2, 2))
    axes = figure.add_axes((0.4, 0.4, 0.1, 0.5), xticks=[], yticks=[])
    figure.text(0.8, 0.1, "beyond the edge")
    figure.text(0.1, 0.2, "one")
    figure.text(0.15, 0.22, "other", fontsize=4)
    figure.legend(axes.plot([0, 1]), ["line"], loc="center")
    kinds = {fault.partition(":")[0] for fault in layout.faults(figure)}
    assert kinds == {"cut off", "overlap", "tiny", "squashed", "the legend covers a panel"}


def test_our_own_study_is_legible_in_a_column(cpu_study):
    assert_legible(cpu_study.figures(width=3.25), 3.25)


@pytest.mark.slow
@LAYOUTS
def test_every_figure_of_a_report_is_legible(variants, width, tmp_path):
    drawn = set()
    for make in studies.STUDIES:
        figures = make(variants, tmp_path).figures(width=width)
        # The first study has tried those that the others share with it.
        assert_legible({name: figure for name, figure in figures.items() if name not in drawn}, width)
        drawn |= set(figures)
    assert set(FIGURES) - drawn == ({"ranking"} if variants == TWO else set())


@pytest.mark.slow
@LAYOUTS
def test_every_figure_of_inspect_and_collapse_is_legible(variants, width):
    inspected = of_runs(studies.inspections(variants), width=width)
    assert tuple(inspected) == OF_RUNS
    assert_legible(inspected | of_collapse(studies.collapse_experiment(variants), width=width), width)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["params_only.md", "checkpoints_one_seed.csv", "one_blown.csv", "bpb.csv"])
def test_the_figures_of_an_unusual_table_are_legible(case):
    result = analysis.fit(studies.CASES / case, perplexity=case.endswith(".md"))
    assert_legible(result.figures(width=3.25), 3.25)


@pytest.mark.slow
@WIDTHS
def test_the_figures_make_room_for_a_larger_font(cpu_study, width):
    with matplotlib.rc_context({"font.size": 11, "font.family": "serif"}):
        figures = cpu_study.figures(width=width)
    assert_legible(figures, width)
