"""Sweeps of code that a researcher patches and edits."""

import os
import shutil

import pandas as pd
import pytest

from tests.support.helpers import MICRO, ROOT, SAMPLES, attnres, read_json, sweep_here, write_yaml

pytestmark = pytest.mark.slow

# A plugin whose side effects are a function of ours that it replaces, and a constant's content, which nothing restores.
PLUGIN = """
import os, sys
sys.path.insert(0, os.path.dirname(__file__))
from rule import combine
from attnres_jax import PreNorm, register_scheme
from attnres_jax.layers import attention
from attnres_jax.training import optimizer

plain = attention.causal_attention
attention.causal_attention = lambda query, key, value: plain(3 * query, key, value)
optimizer.learning_rate.__code__ = (lambda config, step, steps: config.lr / 2).__code__

class Mine(PreNorm):
    def write(self, index, carry, output, memo):
        return combine(carry, output)

register_scheme("mine", Mine)
"""


def write_study(folder, variants, **base):
    data = MICRO["data"] | {"corpus": str(SAMPLES / "store")}
    values = {"base": MICRO | {"data": data} | base, "sizes": {"s": {}}, "variants": variants, "seeds": [0]}
    return write_yaml(folder / "study.yaml", values | {"jobs": 1, "report": "ablation"})


def losses(folder):
    table = pd.read_csv(folder / "results.csv")
    return {(row.variant, row.seed): row.loss for row in table.itertuples()}


def test_a_plugin_stays_out_of_the_baseline_and_an_edit_of_its_helper_renews_its_runs(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    (tmp_path / "rule.py").write_text("def combine(carry, output): return carry + output")
    out = tmp_path / "out"
    study = write_study(tmp_path, ["mine", "prenorm"], plugins=["mine.py"])
    attnres("sweep", study, "--out", out)
    before = losses(out)
    (old_run,) = out.glob("runs/*mine*")

    (tmp_path / "rule.py").write_text("def combine(carry, output): return carry + 0.5 * output")
    said = attnres("sweep", study, "--out", out, "--set", "seeds=[0, 1]").stderr
    after = losses(out)
    assert "the code has been edited" in said
    assert after["mine", 0] != before["mine", 0]
    assert losses(out / "earlier/1") == before
    assert [len(list(out.glob(f"runs/*{variant}*"))) for variant in ("mine", "prenorm")] == [3, 2]
    assert "rule.py that changes its model" in attnres("inspect", old_run, expect=2).stderr

    sweep_here(write_study(tmp_path, ["prenorm"]), tmp_path / "alone")
    assert losses(tmp_path / "alone")["prenorm", 0] == before["prenorm", 0] == after["prenorm", 0]


def test_an_edit_of_read_is_trained_and_renews_only_its_runs(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "attnres_jax", source / "attnres_jax")
    environment = os.environ | {"PYTHONPATH": f"{source}{os.pathsep}{ROOT}"}
    out = tmp_path / "out"
    study = write_study(tmp_path, ["prenorm", "block"])
    attnres("sweep", study, "--out", out, env=environment)
    (old_run,) = out.glob("runs/*block*")

    path = source / "attnres_jax/residuals/attnres.py"
    path.write_text(path.read_text().replace("append(self.norms[row](mix))", "append(2 * self.norms[row](mix))"))
    attnres("sweep", study, "--out", out, env=environment)
    (new_run,) = set(out.glob("runs/*block*")) - {old_run}
    old, new = (read_json(run / "result.json") for run in (old_run, new_run))
    assert [old["backends"]["depth"], new["backends"]["depth"]] == ["xla", "direct"]
    assert losses(out)["block", 0] == pytest.approx(new["val_loss"]) != old["val_loss"]
    assert len(list(out.glob("runs/*prenorm*"))) == 1
