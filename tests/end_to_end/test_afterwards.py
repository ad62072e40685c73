"""What is done with a finished study: further scores, and a publication that trains again."""

import json
import os
import shutil

import pandas as pd
import pytest

from attnres_jax.records.scores import Scores
from tests.support.helpers import ROOT, SAMPLES, attnres, read_json, write_yaml

pytestmark = pytest.mark.slow
PLUGIN = (
    ROOT / "examples/own_scheme.py"
).read_text() + "\nimport os, sys\nsys.path.append(os.path.dirname(__file__))\nimport helper\n"
STUDY = {
    "name": "afterwards",
    "base": {
        "plugins": ["code/scheme.py"],
        "model": {"blocks": 1, "heads": 1, "dtype": "bfloat16"},
        "data": {"corpus": "store", "context": 16, "eval_tokens": 64},
        "train": {"batch": 4, "steps": 6},
    },
    "sizes": {"off": {"model.width": 8}},
    "variants": {"prenorm": {}, "mine": {"residual.scheme": "embedding_skip"}},
    "seeds": [0, 1],
    "tuning": {
        "protocol": "baseline",
        "lrs": [0.01, 0.03, 0.09],
        "settings": {"optimizer.weight_decay": [0.1, 1.0]},
        "max_extensions": 0,
    },
}
TASK = {
    "task": "pick",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "pick.jsonl"}},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "question",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
}
EXTRA = "--set=optimizer.clip=0.5"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("author")
    shutil.copytree(SAMPLES / "store", home / "store")
    (home / "code").mkdir()
    (home / "code/scheme.py").write_text(PLUGIN)
    (home / "code/helper.py").write_text("NAME = 1\n")
    (home / "digits.txt").write_text("0123456789" * 30)
    (home / "pick.jsonl").write_text(json.dumps({"question": "the", "choices": ["fox", "zzz"], "answer": 0}))
    (home / "tasks").mkdir()
    write_yaml(home / "tasks/pick.yaml", TASK)
    attnres("sweep", write_yaml(home / "study.yaml", STUDY), "--out", home / "out", EXTRA)
    return home


def table(folder):
    return pd.read_csv(folder / "results.csv")


def test_a_study_gains_scores_without_training_and_its_publication_trains_again(home, tmp_path):
    trained = {path: path.read_bytes() for path in home.glob("out/runs/*/*") if path.suffix in (".json", ".jsonl")}
    digits = home / "digits.txt"
    attnres("sweep", home / "study.yaml", "--out", home / "out", EXTRA, f"--set=data.eval_corpora.digits={digits}")
    options = ["--corpus=own=store", "--corpus=again=digits.txt", "--tasks=pick", "--include-path=tasks"]
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    printed = attnres("evaluate", "out", *options, cwd=home, env=offline).stdout
    assert all(path.read_bytes() == content for path, content in trained.items())
    assert {path.parent for path in trained} == set(home.glob("out/runs/*"))

    runs = table(home / "out")
    assert "On 5 further scores" in printed and runs["eval.pick.bpb"].notna().all()
    # In float32 they would differ by far more than this from the loss that training measured in bfloat16.
    assert runs["eval.own.loss"].tolist() == pytest.approx(runs.loss.tolist(), abs=1e-6)
    assert runs["eval.again.loss"].tolist() == runs["eval.digits.loss"].tolist() != runs.loss.tolist()
    by_position = Scores.read(home / "out/runs" / runs.folder[0]).loss_by_position
    shares = {1: 1, 2: 1, 4: 2, 8: 4, 16: 8}
    assert sum(shares[end] * loss for end, loss in by_position.items()) / 16 == pytest.approx(runs.loss[0], abs=1e-6)

    published = tmp_path / "published"
    attnres("publish", home / "out", "--out", published)
    files = [path for path in published.rglob("*") if path.is_file()]
    assert {"index.html", "scores.csv", "scores.png", "helper.py"} <= {path.name for path in files}
    assert not [path for path in files if home.name.encode() in path.read_bytes()]

    shutil.copytree(SAMPLES / "store", published / "data/store")
    shutil.move(home / "code", home / "gone")
    again = attnres("sweep", published / "study.yaml", "--out", tmp_path / "again")
    assert "published" not in again.stderr.replace(str(published), "")
    assert read_json(tmp_path / "again/study.json")["trials"] == []
    assert table(tmp_path / "again")[["folder", "loss", "lr"]].equals(runs[["folder", "loss", "lr"]])

    other = attnres("plan", published / "study.yaml", "--set=data.corpus=stdlib")
    assert "The data differ from the published study's, in corpus" in other.stderr
