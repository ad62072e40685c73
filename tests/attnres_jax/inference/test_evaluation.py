"""Bits per byte, and how an evaluation keeps a run's scores. test_lm_eval_adapter.py has the harness's tasks."""

import dataclasses
import json
import math
import shutil
from unittest import mock

import numpy as np
import pytest
from typer.testing import CliRunner

from attnres_jax.data import packing
from attnres_jax.data.corpus import open_corpus
from attnres_jax.data.prepare import prepare
from attnres_jax.data.tokenizers import load_tokenizer
from attnres_jax.inference.evaluation import evaluate
from attnres_jax.inference.trained import TrainedRun
from attnres_jax.parallel import runtime
from sweeps.cli import app
from tests.support.helpers import read_json

# A byte-level tokenizer spells a space as U+0120, and the two bytes of an e with an acute as U+00C3 U+00A9.
PIECES = ["<|endoftext|>", "a", "b", "\u0120", "\u00c3", "\u00a9", "ab", "\u0120ab", "\u00c3\u00a9", "abab"]
MERGES = [["a", "b"], ["\u0120", "ab"], ["\u00c3", "\u00a9"], ["ab", "ab"]]
END, A, AB, SPACE_AB, E_ACUTE, ABAB = 0, 1, 6, 7, 8, 9


def write_tokenizer(path):
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    definition = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {piece: number for number, piece in enumerate(PIECES)}, "merges": MERGES},
    }
    path.write_text(json.dumps(definition))
    return str(path)


def as_if_trained_on(run, store, **data_settings):
    data = run.config.data.model_copy(update={"corpus": str(store.folder), **data_settings})
    facts = {"vocabulary": store.vocabulary, "fingerprints": packing.fingerprints(store, data), "val_loss": 2.0}
    config = run.config.model_copy(
        update={"data": data, "model": run.config.model.model_copy(update={"vocab_size": 257})}
    )
    return dataclasses.replace(
        run, config=config, trained_model=config.model, header=run.result.model_copy(update=facts)
    )


@pytest.mark.slow
def test_bits_per_byte_count_the_bytes_of_the_scored_targets(sample_run, tmp_path):
    tokenizer = write_tokenizer(tmp_path / "tokenizer.json")
    (tokens,) = load_tokenizer(tokenizer).encode(["abab ab\u00e9".encode()])
    assert tokens.tolist() == [ABAB, SPACE_AB, E_ACUTE, END]

    # Of four windows, the first and the third are scored. The very first token is an input only.
    validation = [
        [A],
        [ABAB, SPACE_AB, E_ACUTE],  # 4 + 3 + 2 bytes.
        [A, A, A],
        [AB, END, ABAB],  # 2 + 0 + 4 bytes.
        [A, A, A],
    ]
    files = [tmp_path / "train.tokens", tmp_path / "validation.tokens"]
    np.full(9, A, "<u2").tofile(files[0])
    np.concatenate(validation).astype("<u2").tofile(files[1])
    store = prepare(files, tmp_path / "store", tokenizer=tokenizer, dtype="uint16")
    run = as_if_trained_on(TrainedRun.open(sample_run), store, context=3, eval_tokens=6)

    six_targets_in_bits = 6 * 2.0 / math.log(2)
    assert evaluate([run]).runs[str(sample_run)].bits_per_byte == pytest.approx(six_targets_in_bits / 15, rel=1e-12)


def test_the_command_adds_to_the_stored_scores_and_keeps_what_it_does_not_know(sample_run, monkeypatch):
    monkeypatch.setattr(runtime, "configure", lambda: None)  # It would change this whole process.
    earlier = {"tasks": {"pick": {"metrics": {"acc": 0.25}, "num_fewshot": None, "limit": 4}}, "later": [1]}
    (sample_run / "scores.json").write_text(json.dumps({"format": 1, "bits_per_byte": None, **earlier}))
    done = CliRunner().invoke(app, ["evaluate", str(sample_run), "--json"], catch_exceptions=False)

    # The sample's validation split has no separator among its targets, so each token is one byte.
    bits_per_token = read_json(sample_run / "result.json")["val_loss"] / math.log(2)
    expected = {"bits_per_byte": pytest.approx(bits_per_token), "loss_by_position": mock.ANY, **earlier}
    assert json.loads(done.stdout) == {"runs": {str(sample_run): {"format": 1, **expected}}}
    assert read_json(sample_run / "scores.json") == {"format": 1, **expected, "checksum": mock.ANY}
    assert "pick acc, limit 4" in CliRunner().invoke(app, ["evaluate", str(sample_run)]).stdout


def test_without_its_corpus_a_run_gets_a_warning_and_no_bits_per_byte(sample_run, capsys):
    shutil.rmtree("store")
    open_corpus.cache_clear()
    found = evaluate([TrainedRun.open(sample_run)])
    assert found.to_json() == {"runs": {str(sample_run): {"bits_per_byte": None, "tasks": {}}}}
    assert "No bits per byte" in capsys.readouterr().err
