import csv
import html.parser
import json
import os

import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest

import analysis
from analysis.report.figures.style import Palette
from attnres_jax import UserError, records
from tests.support.helpers import ROOT
from tests.support.simulation import exact, simulate

NAMES = ["<script>alert(1)</script>", r"$\nonsense{$", "=HYPERLINK(1)", "_hidden [red]"]


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_report_is_self_contained_and_names_stay_text(tmp_path):
    study = simulate(np.random.default_rng(0), seeds=2)
    block = study[study.variant == "block"]
    pd.concat([study, *(block.assign(variant=name) for name in NAMES)]).to_csv(tmp_path / "runs.csv", index=False)
    result = analysis.fit(tmp_path / "runs.csv")
    folder = result.save(tmp_path / "report").parent

    for page in (Page((folder / "index.html").read_text()), Page(result._repr_html_())):
        assert all(name in page.text for name in NAMES)
        assert not {"script", "link", "a"} & {tag for tag, _ in page.tags}
    images = [attributes["src"] for tag, attributes in Page((folder / "index.html").read_text()).tags if tag == "img"]
    assert len(images) == 4 and all(image.startswith("data:image/png") for image in images)
    assert sorted(path.stem for path in folder.glob("*.pdf")) == sorted(path.stem for path in folder.glob("*.png"))
    assert json.loads((folder / "fit.json").read_text()) == result.to_dict()
    for name in ("fits", "multipliers", "gaps", "residuals"):
        assert "'=HYPERLINK(1)" in [
            row["variant"] for row in csv.DictReader((folder / f"{name}.csv").read_text().splitlines())
        ]
    assert len(result.figures()["loss_vs_compute"].legends[0].get_texts()) == 6


def test_the_arrow_spans_the_multiplier_at_equal_loss(tmp_path):
    exact(1.4).to_csv(tmp_path / "runs.csv")
    arrow = analysis.fit(tmp_path / "runs.csv").figures()["loss_vs_compute"].axes[0].texts[0]
    assert arrow.xyann[0] / arrow.xy[0] == pytest.approx(1.4)
    assert arrow.xyann[1] == arrow.xy[1]


def test_a_variant_keeps_its_colour_and_no_two_look_alike():
    few, many = (Palette(["prenorm", "full"], "prenorm"), Palette([*"abcdefghijkl", "full", "prenorm"], "prenorm"))
    assert few.marks("full") == many.marks("full")
    assert len({tuple(many.marks(name).values()) for name in [*"abcdefghijkl", "full", "prenorm"]}) == 14


def test_a_report_overwrites_nothing_else(tmp_path):
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(UserError, match="holds something else"):
        analysis.fit("paper").save(tmp_path)
    assert os.listdir(tmp_path) == ["index.html"]


def fake_study(folder, report, losses, blocks=None):
    runs = []
    for number, ((size, variant, seed), loss) in enumerate(losses.items()):
        facts = {
            "variant": variant,
            "size": size,
            "seed": seed,
            "params": 1e5,
            "tokens": 1e6,
            "flops": 6e11,
            "lr": 0.01,
        }
        facts |= {"schedule": "cosine", "warmup": 0.1, "epochs": 0.1, "fingerprints": {}, "folder": str(number)}
        runs.append(facts | {"steps": 1, "shape": {"sublayers_per_block": (blocks or {}).get(variant)}})
        (folder / "runs" / str(number)).mkdir(parents=True)
        records.write(folder / "runs" / str(number) / "result.json", {"status": "finished", "val_loss": loss})
    settings = {"name": "fake", "baseline": "prenorm", "report": report, "budgets": None, "tuning": None}
    records.write(folder / "study.json", {**settings, "runs": runs, "trials": [], "learning_rates": []})
    return analysis.fit(folder)


def test_the_ablation_table_gives_paired_gaps(tmp_path):
    losses = {("a", "prenorm", 0): 2.0, ("a", "prenorm", 1): 2.5, ("a", "full", 0): 1.9, ("a", "full", 1): 2.38}
    result = fake_study(tmp_path, "ablation", losses)
    assert "-0.1100 (-0.2371 to +0.0171)" in repr(result)  # The t quantile at 1 degree of freedom is 12.706.
    assert list(result.figures()) == ["ablation"]


def test_the_block_size_figure_orders_by_block_size(tmp_path):
    losses = {("a", "prenorm", 0): 2.0, ("a", "eight", 0): 1.95, ("a", "full", 0): 1.9}
    figure = fake_study(tmp_path, "block_size", losses, {"eight": 8, "full": 1}).figures()["block_size"]
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[1, 1.9], [8, 1.95]]


def test_the_grid_figure_puts_each_shape_in_its_cell(tmp_path):
    losses = {(f"d{d}_h{h}", "prenorm", 0): d + h for d in (15, 5) for h in (0.7, 0.3)}
    figure = fake_study(tmp_path, "grid", losses).figures()["architecture_grid"]
    assert figure.axes[0].images[0].get_array().tolist() == [[5.3, 15.3], [5.7, 15.7]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "on_own_study"),
    [
        *((path.name, False) for path in sorted((ROOT / "notebooks").glob("*.ipynb"))),
        ("dynamics_and_collapse.ipynb", True),
    ],
)
def test_the_notebook_runs_and_shows_tables_and_figures(name, on_own_study, sample_study, monkeypatch):
    path = ROOT / "notebooks" / name
    if on_own_study:
        monkeypatch.setenv("ATTNRES_SOURCE", str(sample_study))
    folder = sample_study.parent if on_own_study else path.parent
    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}).execute()
    shown = {kind for cell in notebook.cells for output in cell.get("outputs", []) for kind in output.get("data", {})}
    assert {"text/html", "image/png"} <= shown
