"""`attnres_jax.load` and `attnres export`, on the stored sample of the first release."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
from typer.testing import CliRunner

import attnres_jax
from attnres_jax import UserError
from attnres_jax.base.settings import validate
from attnres_jax.config import RunConfig
from attnres_jax.data.corpus import open_corpus
from attnres_jax.parallel import runtime
from sweeps.cli import app
from tests.attnres_jax.inference.direct import Direct
from tests.support import oracle
from tests.support.helpers import SAMPLES, read_json

(BLOCK_RUN,) = SAMPLES.glob("study/runs/long-block-*")
(PRENORM_RUN,) = SAMPLES.glob("study/runs/long-prenorm-*")


@pytest.fixture(scope="module")
def model():
    return attnres_jax.load(BLOCK_RUN)


@pytest.fixture(scope="module")
def windows():
    """The run's validation set: all the windows that its validation split holds."""
    tokens = np.asarray(open_corpus(str(SAMPLES / "store")).tokens("validation"))
    return np.lib.stride_tricks.sliding_window_view(tokens, 17)[::16].astype(int)


def test_the_logits_reproduce_the_validation_loss(model, windows):
    log_probabilities = oracle.log_softmax(np.float64(model.logits(windows[:, :-1])), axis=-1)
    loss = -np.take_along_axis(log_probabilities, windows[:, 1:, None], axis=-1).mean()
    assert loss == pytest.approx(read_json(BLOCK_RUN / "result.json")["val_loss"], abs=1e-5)


def test_the_export_alone_gives_the_same_logits_in_the_oracle(model, windows, tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "configure", lambda: None)  # It would change this whole process.
    for _ in range(2):  # An export may be repeated.
        CliRunner().invoke(app, ["export", str(BLOCK_RUN), "--out", str(tmp_path)], catch_exceptions=False)

    weights = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    exported = json.loads((tmp_path / "config.json").read_text())
    values = {"model": exported["model"], "residual": exported["residual"], "train": {"steps": 1}}
    wide_weights = {path: np.float64(weight) for path, weight in weights.items()}
    expected = oracle.logits(wide_weights, windows[:, :-1], validate(RunConfig, values))
    np.testing.assert_allclose(model.logits(windows[:, :-1]), expected, atol=1e-4)
    assert weights.keys() == model.weights.keys()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]

    with pytest.raises(UserError, match="holds something else"):
        CliRunner().invoke(app, ["export", str(PRENORM_RUN), "--out", str(tmp_path)], catch_exceptions=False)

    (tmp_path / "model.safetensors").write_bytes(b"fine-tuned")
    with pytest.raises(UserError, match="is not what this export would write"):
        CliRunner().invoke(app, ["export", str(BLOCK_RUN), "--out", str(tmp_path)], catch_exceptions=False)
    assert (tmp_path / "model.safetensors").read_bytes() == b"fine-tuned"


def test_depth_weights_are_the_softmax_over_the_embedding_and_the_block(model):
    tokens = model.encode("def f(")
    found = model.depth_weights(tokens)

    weights = {path: np.float64(weight) for path, weight in model.weights.items()}
    config = Direct(BLOCK_RUN).config.model
    embedding = weights["embedding"][tokens]
    first_input = oracle.rms(embedding, 1e-6) * weights["residual.norms.0.gain"]
    (first_output,) = oracle.sublayer(weights, 0, first_input[None], config)
    query = weights["residual.queries"][1] * weights["residual.key_gains"][1]
    scores = np.stack([oracle.rms(source, 1e-6) @ query for source in (embedding, first_output)], axis=-1)

    assert found.shape == (len(tokens), config.sublayers + 1, config.blocks + 1)
    assert (found[:, 0, 0] == 1).all()
    np.testing.assert_allclose(found[:, 1, :2], oracle.softmax(scores, axis=-1), atol=1e-5)
    np.testing.assert_allclose(found.sum(axis=-1), 1, atol=1e-5)
    with pytest.raises(UserError, match="reports no depth weights"):
        attnres_jax.load(PRENORM_RUN).depth_weights(tokens)


@pytest.mark.slow
def test_generation_is_the_oracles(model):
    assert model.generate("def ", max_new_tokens=4).text == Direct(BLOCK_RUN).greedy("def ", 4)


def test_an_unfinished_run_gives_any_kept_checkpoint(model, sample_run, capsys):
    (sample_run / "result.json").unlink()
    (other_run,) = sample_run.parent.glob("long-prenorm-*")
    shutil.copytree(other_run / "checkpoints/90", sample_run / "checkpoints/95")
    (sample_run / "checkpoints/90").rename(sample_run / "checkpoints/40")

    np.testing.assert_equal(attnres_jax.load(sample_run, step=40).weights, model.weights)
    with pytest.raises(UserError, match=r"no checkpoint of step 41\. It keeps 40, 95"):
        attnres_jax.load(sample_run, step=41)
    shutil.rmtree(sample_run / "checkpoints/95")
    assert attnres_jax.load(str(sample_run)).step == 40
    assert "has not finished" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ("text", "model.encode"),
        ([[1, 2], [3]], "one length"),
        ([0.5], "must be integers"),
        ([], "must be integers"),
        ([[[1]]], "must be integers"),
        ([-1], "between 0 and 256"),
        ([257], "between 0 and 256"),
        ([1] * 17, "context is 16"),
    ],
)
def test_bad_tokens_are_refused(model, tokens, message):
    with pytest.raises(UserError, match=message):
        model.logits(tokens)


@pytest.mark.parametrize("options", [{"prompt": [1, 2]}, {"max_new_tokens": 0}, {"batch": 0.5}, {"top_k": -1}])
def test_bad_options_of_generation_are_refused(model, options):
    with pytest.raises(UserError):
        model.generate(**options)
