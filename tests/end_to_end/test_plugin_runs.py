"""A plugin's runs through the real commands: resuming, and opening them after the plugin has changed or gone."""

import json
import shutil

import numpy as np
import pytest

import attnres_jax
from attnres_jax import UserError
from attnres_jax.data.corpus import open_corpus
from attnres_jax.records.metrics import read_metrics
from tests.support import oracle
from tests.support.helpers import MICRO, ROOT, SAMPLES, attnres, read_json, sweep_here, write_yaml

pytestmark = pytest.mark.slow

# The plugin leaves a mark beside the study whenever it runs.
MARK = "\nimport pathlib\npathlib.Path({!r}).touch()\n"
GENERATE = ["--prompt", "def ", "--max-new-tokens", "8", "--temperature", "1", "--json"]


def test_a_plugins_run_resumes_exactly_and_stands_alone(tmp_path):
    plugin = tmp_path / "mine.py"
    mark = tmp_path / "ran"
    plugin.write_text((ROOT / "examples/sublayer_dropout.py").read_text() + MARK.format(str(mark)))
    base = MICRO | {
        "plugins": ["mine.py"],
        "data": {"corpus": str(SAMPLES / "store"), "context": 16},
        "train": {"batch": 4, "steps": 40},
        "checkpoint": {"every": 20, "keep": 2},
    }
    values = {"base": base, "sizes": {"one": {}}, "variants": ["prenorm", "sublayer_dropout"], "report": "ablation"}
    study = write_yaml(tmp_path / "study.yaml", values)
    sweep_here(study, tmp_path / "out")
    (run,) = tmp_path.glob("out/runs/*sublayer_dropout*")
    (prenorm_run,) = tmp_path.glob("out/runs/*prenorm*")

    # The stored validation loss has no term of the scheme's, and nothing random.
    model = attnres_jax.load(run)
    tokens = np.asarray(open_corpus(str(SAMPLES / "store")).tokens("validation"))
    windows = np.lib.stride_tricks.sliding_window_view(tokens, 17)[::16].astype(int)
    logits = model.logits(windows[:, :-1])
    loss = -np.take_along_axis(oracle.log_softmax(np.float64(logits), axis=-1), windows[:, 1:, None], axis=-1).mean()
    result = read_json(run / "result.json")
    assert loss == pytest.approx(result["val_loss"], abs=1e-5)
    assert result["mixing_count"] == "traced"
    assert all(len(line.scheme["mean_square"]) == 2 for line in read_metrics(run) if line.loss is not None)
    assert attnres_jax.load(run, step=20).weights["residual.clock.updates"] == 20

    (run / "result.json").unlink()
    shutil.rmtree(run / "checkpoints/40")
    sweep_here(study, tmp_path / "out")
    assert read_json(run / "result.json")["resumed_from_step"] == 20
    np.testing.assert_equal(attnres_jax.load(run).weights, model.weights)

    plugin.write_text(plugin.read_text().replace("(scale * output)", "(-scale * output)"))
    with pytest.raises(UserError, match="has changed"):
        attnres_jax.load(run)
    np.testing.assert_array_equal(attnres_jax.load(run, trust_plugins=True).logits(windows[:, :-1]), logits)

    copied = shutil.copytree(run, tmp_path / "elsewhere")
    plugin.unlink()
    mark.unlink()
    assert "--trust-plugins" in attnres("generate", copied, *GENERATE, expect=2).stderr
    attnres_jax.load(shutil.copytree(prenorm_run, tmp_path / "prenorm"))
    assert not mark.exists()
    (found,) = json.loads(attnres("generate", copied, *GENERATE, "--trust-plugins").stdout)["generations"]
    assert found["tokens"] == model.generate("def ", max_new_tokens=8, temperature=1).tokens
    assert mark.exists()
