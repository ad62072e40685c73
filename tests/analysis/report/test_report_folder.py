import csv
import html.parser
import json
import os

import pytest
from matplotlib.figure import Figure

from analysis.report import report_folder
from attnres_jax import UserError
from tests.analysis.report.studies import AWKWARD_NAMES


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def report(awkward, tmp_path_factory):
    return awkward.save(tmp_path_factory.mktemp("report"), names={"block": "Ours & co"}).parent


@pytest.fixture(scope="module")
def page(report):
    return Page((report / "index.html").read_text())


@pytest.mark.slow
def test_names_stay_text_on_the_page_and_in_a_notebook(awkward, page):
    for shown in (page, Page(awkward._repr_html_())):
        assert [name for name in AWKWARD_NAMES if name not in shown.text] == []
        assert not {"script", "link", "a"} & {tag for tag, _ in shown.tags}


def test_the_page_needs_no_other_file_and_holds_every_figure(report, page):
    addresses = [tag[key] for _, tag in page.tags for key in ("src", "srcset", "href") if key in tag]
    assert all(address.startswith("data:image/png") for address in addresses)
    shown = [attributes["id"] for tag, attributes in page.tags if tag == "figure"]
    assert shown == ["loss_vs_compute", "ranking", "paired_gaps", "multiplier_vs_compute", "residuals"]
    assert len(addresses) == len(shown) + 1  # The main figure has a second form, for phones.
    for suffix in ("png", "pdf"):
        assert {path.stem for path in report.glob(f"*.{suffix}")} == set(shown)


def test_the_page_opens_with_the_answer(page):
    assert "Ours & co is better than PreNorm: its compute multiplier is 1." in " ".join(page.text.split())
    body = [tag for tag, _ in page.tags]
    assert body[body.index("h1") :][:3] == ["h1", "p", "strong"]


def test_the_page_has_the_methods_and_defines_its_terms(awkward, page):
    assert awkward.methods(names={"block": "Ours & co"}) in page.text
    assert "as in the tableThe FLOPs are the source's own" in page.text


def test_the_files_hold_the_numbers_and_no_formula_for_a_spreadsheet(awkward, report):
    assert json.loads((report / "fit.json").read_text()) == awkward.to_dict()
    assert (report / "table.tex").read_text() == awkward.to_latex(names={"block": "Ours & co"})
    for name in ("fits", "multipliers", "gaps", "residuals"):
        rows = csv.DictReader((report / f"{name}.csv").read_text().splitlines())
        assert "'=HYPERLINK(1)" in [row["variant"] for row in rows]


@pytest.mark.parametrize("name", ["gaps", "residuals"])
def test_a_csv_file_says_what_the_json_says(awkward, report, name):
    found = awkward.to_dict()
    expected = found["gaps"]["block"] if name == "gaps" else found["fits"]["block"]["residuals"]
    rows = csv.DictReader((report / f"{name}.csv").read_text().splitlines())
    written = [{key: row[key] for key in expected[0]} for row in rows if row["variant"] == "block"]
    assert written == [{key: str(value) for key, value in row.items()} for row in expected]


def test_a_report_overwrites_nothing_else(paper, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(UserError, match="holds something else"):
        paper.save(tmp_path)
    assert os.listdir(tmp_path) == ["index.html"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 83}, "2.5 to 30 inches"),
        ({"width": float("nan")}, "inches"),
        ({"names": {"blok": "Ours"}}, "no variant 'blok'"),
        ({"colours": {"blok": "teal"}}, "no variant 'blok'"),
        ({"colours": {"block": "tael"}}, "'tael' for block is no colour"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_written(paper, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        paper.save(tmp_path / "report", **options)
    assert os.listdir(tmp_path) == []


def test_saving_again_removes_only_the_files_that_we_wrote(paper, tmp_path, monkeypatch):
    def save(figure):
        monkeypatch.setattr(report_folder, "draw_figures", lambda *_: {figure: Figure(figsize=(1, 1))})
        paper.save(tmp_path)

    save("ranking")
    mine = ["scores.csv", "training_curves.pdf", "trials_of_mine.png"]
    for name in mine:
        (tmp_path / name).write_text("mine")
    save("residuals")
    assert [(tmp_path / name).read_text() for name in mine] == ["mine"] * 3
    assert (tmp_path / "residuals.pdf").exists() and not list(tmp_path.glob("ranking.*"))
