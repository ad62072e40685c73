"""The tables of our results in the docs are those that the committed results give."""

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
    page = "Above.\n<!-- table: cpu -->\n| stale |\n<!-- end of table -->\nBelow.\n"
    above, table, below = script["rewritten"](page).split("\n\n")
    assert (above, below) == ("Above.\n<!-- table: cpu -->", "<!-- end of table -->\nBelow.\n")
    assert table.splitlines()[:2] == ["| Variant | In FLOPs |", "|---|---|"]
    assert "stale" not in table


def test_the_readmes_figure_is_up_to_date(script, monkeypatch):
    figure = script["front_figure"]
    assert figure.is_current()
    monkeypatch.setitem(figure.SOURCES, "Another", "paper")
    assert not figure.is_current()
