import math
import shutil

import pandas as pd
import pytest
from typer.testing import CliRunner

import analysis
from attnres_jax.base.errors import UserError
from sweeps.cli.application import app
from tests.analysis import invented
from tests.analysis.sources.support import change_study, without_places
from tests.support.helpers import ROOT


def publish(study, out, figure="paired_gaps"):
    arguments = ["publish", str(study), "--out", str(out), "--figure", figure, "--name", "block=Ours"]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def content(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*") if path.is_file()}


@pytest.fixture
def study(tmp_path):
    return invented.tuned_study(tmp_path / "study")


def test_what_is_published_gives_the_studys_result_and_names_no_path(study, tmp_path):
    out = tmp_path / "out"
    publish(study, out)
    files = content(out)
    assert files.keys() == {
        "results.csv",
        "tuning.csv",
        "table.tex",
        "paired_gaps.png",
        "paired_gaps.pdf",
        "index.html",
        "study.yaml",
    }
    assert b"Ours &" in files["table.tex"]
    assert not any(str(tmp_path).encode() in data for data in files.values())
    assert analysis.fit(out).summary() == analysis.fit(study).summary()


def test_publishing_again_removes_earlier_figures_and_keeps_the_users_files(study, tmp_path):
    out = tmp_path / "out"
    publish(study, out)
    for name in ("notes.md", "training_curves.pdf", "dynamics.csv"):
        (out / name).write_text("mine")
    publish(study, out, figure="residuals")
    assert {name for name in content(out) if not name.endswith((".csv", ".tex", ".html", ".yaml"))} == {
        "notes.md",
        "residuals.png",
        "residuals.pdf",
        "training_curves.pdf",
    }
    assert (out / "dynamics.csv").read_text() == "mine"


def test_a_study_without_a_name_is_known_by_its_runs(tmp_path):
    def study(folder, lr, seeds=3):
        made = invented.InventedStudy(tmp_path / folder)
        for seed in range(seeds):
            made.add("prenorm", "s", seed, 2.2 + seed / 100)
            made.add("block", "s", seed, 2.1 - seed / 100, lr=lr)
        return made.write(name=None)

    out = tmp_path / "out"
    publish(study("a", lr=0.05), out, "ablation")
    before = content(out)
    with pytest.raises(UserError, match="something else than this study's earlier publication"):
        publish(study("b", lr=0.003), out, "ablation")
    assert content(out) == before
    publish(study("a", lr=0.02, seeds=2), out, "ablation")
    assert len(analysis.fit(out).runs) == 4


@pytest.mark.parametrize("other", [{"lr": 0.003}, {"loss": 2.0}], ids=["other runs", "the same runs, other losses"])
def test_another_study_of_the_same_name_keeps_the_earlier_publication(other, tmp_path):
    def study(folder, lr=0.05, loss=2.1):
        made = invented.InventedStudy(tmp_path / folder)
        for seed in range(3):
            made.add("prenorm", "s", seed, 2.2 + seed / 100)
            made.add("block", "s", seed, loss - seed / 300, lr=lr)
        return made.write(name="same")

    out = tmp_path / "out"
    first = study("a")
    for _ in range(2):
        publish(first, out, "ablation")
    before = content(out)
    assert not (out / "replaced").exists()
    assert "from other runs" in publish(study("b", **other), out, "ablation").stderr
    assert content(out / "replaced/1") == before != content(out)


def test_a_publication_from_before_there_were_lists_is_replaced_and_nothing_is_lost(study, tmp_path):
    out = shutil.copytree(ROOT / "experiments/results/depth", tmp_path / "out")
    (out / ".written.json").unlink(missing_ok=True)
    earlier = content(out)
    (out / "training_curves.pdf").write_text("mine")
    change_study(study, name=pd.read_csv(out / "results.csv")["study.name"][0])
    publish(study, out)
    assert analysis.fit(out).summary() == analysis.fit(study).summary()
    assert (out / "training_curves.pdf").read_text() == "mine" and not (out / "loss_vs_depth.png").exists()
    assert content(out / "replaced/1") == earlier


def test_nothing_else_is_overwritten(study, tmp_path):
    foreign = tmp_path / "foreign"
    foreign.mkdir()
    (foreign / "results.csv").write_text("my,own\n1,2\n")
    of_another = tmp_path / "another"
    publish(study, of_another)
    change_study(study, name="renamed")
    for out, message in ((foreign, "something else"), (of_another, "something else"), (study, "study's own folder")):
        before = content(out)
        with pytest.raises(UserError, match=message):
            publish(study, out)
        assert content(out) == before


def test_a_diverged_run_is_published_and_a_missing_one_stops_it(tmp_path):
    def with_last_loss(loss):
        study = invented.InventedStudy(tmp_path / str(loss))
        for seed, own in enumerate((2.0, 2.1, loss)):
            study.add("prenorm", "s", seed, 2.2)
            study.add("block", "s", seed, own)
        return study.write()

    with pytest.raises(UserError, match="1 of its 6 runs"):
        publish(with_last_loss(None), tmp_path / "out", "ablation")
    assert not (tmp_path / "out").exists()
    publish(with_last_loss(math.inf), tmp_path / "out", "ablation")
    assert [run["status"] for run in without_places(analysis.fit(tmp_path / "out"))["lost_runs"]] == ["diverged"]


def test_an_unknown_figure_or_a_folder_without_a_study_is_named(study, tmp_path):
    with pytest.raises(UserError, match=r"no figure 'loss_vs_depth'. Choose from: loss_vs_compute"):
        publish(study, tmp_path / "out", "loss_vs_depth")
    with pytest.raises(UserError, match=r"has no study\.json"):
        publish(tmp_path, tmp_path / "out")
    assert not (tmp_path / "out").exists()
