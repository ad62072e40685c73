"""What released versions stored must open for ever. Add samples; never change or remake these."""

import json

import numpy as np
import pytest

from attnres_jax.base.settings import validate
from attnres_jax.config import RunConfig
from attnres_jax.data.corpus import open_corpus
from attnres_jax.inference.trained import TrainedRun
from attnres_jax.residuals.registry import BUILT_IN
from sweeps.planning.layering import flatten, read_document
from sweeps.planning.study import load_study
from tests.support import oracle
from tests.support.helpers import SAMPLES, attnres, read_json, sweep_here


def test_the_study_file_still_names_the_same_runs():
    study = load_study(read_document(str(SAMPLES / "study.yaml"), ["studies"]), [])
    assert [run.folder_name for run in study.reported_runs()] == [
        run["folder"] for run in read_json(SAMPLES / "study/study.json")["runs"]
    ]


def test_no_default_has_changed():
    least = {"model": {"blocks": 1, "width": 2, "heads": 1}, "train": {"steps": 1}}
    schemes = {name: scheme.settings_class().model_dump() for name, scheme in BUILT_IN.items()}
    now, released = (
        flatten({**validate(RunConfig, least).model_dump(), "schemes": schemes}),
        read_json(SAMPLES / "defaults.json"),
    )
    assert {key: now.get(key, "gone") for key in released} == released


def test_the_checkpoint_and_the_token_store_give_the_recorded_loss(sample_run):
    run, tokens = TrainedRun.open(sample_run), open_corpus(str(SAMPLES / "store")).tokens("validation")
    windows = np.array([tokens[start : start + 17] for start in range(0, len(tokens) - 16, 16)], int)
    config = run.config.model_copy(update={"residual": {"sublayers_per_block": 2}})
    weights = {path: np.float64(weight) for path, weight in run.weights.items()}
    assert oracle.loss(weights, windows, config) == pytest.approx(run.result.val_loss, abs=1e-5)


@pytest.mark.slow
def test_a_sweep_resumes_from_the_stored_checkpoint(sample_run, tmp_path):
    before = read_json(sample_run / "result.json")
    (sample_run / "result.json").unlink()
    sweep_here(SAMPLES / "study.yaml", sample_run.parent.parent)
    after = read_json(sample_run / "result.json")
    assert after["resumed_from_step"] == before["steps"]
    assert after["val_loss"] == pytest.approx(before["val_loss"], abs=1e-5)


def test_the_stored_runs_are_shown_as_finished():
    shown = json.loads(attnres("status", SAMPLES / "study", "--json").stdout)["runs"]
    assert [run["status"] for run in shown] == ["finished"] * 6
