"""The tables of our results in the docs are those that the committed results give."""

import re
import runpy

import pytest

from tests.support.helpers import ROOT


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(ROOT / "scripts/results_tables.py"))


def test_the_pages_are_up_to_date(script):
    for name in script["PAGES"]:
        page = (ROOT / name).read_text(encoding="utf-8")
        assert "<!-- table: " in page
        assert script["rewritten"](page) == page


def test_only_what_stands_between_the_markers_is_replaced(script):
    page = "Above.\n<!-- table: ladder -->\n| stale |\n<!-- end of table -->\nBelow.\n"
    above, table, below = script["rewritten"](page).split("\n\n")
    assert (above, below) == ("Above.\n<!-- table: ladder -->", "<!-- end of table -->\nBelow.\n")
    assert table.splitlines()[:2] == ["| Variant | In FLOPs | At 12x16 | At 17x32 |", "|---|---|---|---|"]
    assert "stale" not in table


def test_the_readmes_figure_is_up_to_date(script, monkeypatch):
    figure = script["front_figure"]
    assert figure.is_current()
    monkeypatch.setitem(figure.SOURCES, "Another", "paper")
    assert not figure.is_current()


def with_verdict(cells, verdict):
    return set(cells.index[cells.str.endswith(f", {verdict}")])


def side_of_one(cell):
    """Returns 1 for an interval above 1, -1 for one below, and 0 for one that holds it."""
    _, low, high = map(float, re.findall(r"[\d.]+", cell))
    return (low > 1) - (high < 1)


def test_the_answers_in_words_are_those_of_the_tables(script):
    """If this fails, rewrite the answers in docs/findings.md and the README."""
    modern = script["modern"]()
    assert with_verdict(modern["Over Depth-scaled"], "curves_cross") == {"Block AttnRes", "block_inkling"}
    assert with_verdict(modern["Over PreNorm"], "better") == {"Block AttnRes"}
    assert with_verdict(modern["Over PreNorm"], "worse") == {"MUDDFormer"}
    assert all(cell == "-" or cell.endswith("inconclusive") for cell in modern.filter(like="WordNet").stack())
    sides = [[side_of_one(cell) for cell in cells] for _, cells in script["modern_by_size"]().items()]
    assert sides[0] == [-1, 0, 0, 1, 1] and sides[1][-2:] == [1, 1]
    assert sides[2][0] == 1 and 1 not in sides[2][-2:]

    league = script["league"]()
    assert len(league) == 22
    assert with_verdict(league["Gap to PreNorm"], "better") == {"block_inkling", "Depth-scaled"}
    assert with_verdict(league["Gap to PreNorm"], "inconclusive") >= {"Block AttnRes", "Full AttnRes"}
    assert not with_verdict(league["Gap to Depth-scaled"], "better")
    assert "block_inkling" in with_verdict(league["Gap to Depth-scaled"], "inconclusive")

    attnres = {"Block AttnRes", "Full AttnRes"}
    better = [with_verdict(cells, "better") & attnres for _, cells in script["depthbench"]().items()]
    assert better == [{"Full AttnRes"}, attnres, set()]

    ladder = script["ladder"]()["In FLOPs"]
    assert (with_verdict(ladder, "better"), with_verdict(ladder, "worse")) == ({"Block AttnRes"}, {"mHC-lite"})

    better = [with_verdict(cells, "better") for _, cells in script["depth"]().items()]
    shapes = [["8x32", "16x24", "32x16"], ["16x24", "32x16"], []]
    assert better == [{f"{variant}, {shape}" for variant in attnres for shape in some} for some in shapes]
