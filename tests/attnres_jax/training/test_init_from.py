"""Which parents `train.init_from` accepts. The parent is a stored run of Block AttnRes, and nothing is trained."""

import json
import re
import shutil

import jax
import numpy as np
import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.base.settings import validate
from attnres_jax.config import ModelConfig, RunConfig
from attnres_jax.nn.params import bind
from attnres_jax.parallel.mesh import make_mesh
from attnres_jax.residuals.attnres import BlockSettings
from attnres_jax.training.init_from import check_parent
from attnres_jax.training.program import Program
from attnres_jax.training.starting import starting_weights
from sweeps.planning.layering import merge, nest
from sweeps.planning.runs import plan_run
from tests.support.helpers import SAMPLES, read_json

(PARENT,) = SAMPLES.glob("study/runs/long-block-*")
STORED = read_json(PARENT / "result.json")

MAY_DIFFER = {"depth_backend": "xla", "dtype": "bfloat16", "remat": True, "rope_base": 500.0, "embedding_scale": 0.5}
MAY_DIFFER |= {"sliding_window": 4, "rope_scaling": {"factor": 2.0}}
MODEL_MUST_MATCH = {
    "blocks": 2,
    "width": 16,
    "heads": 2,
    "kv_heads": 1,
    "head_dim": 4,
    "mlp_width": 12,
    "vocab_size": 300,
    "norm_eps": 1e-5,
    "mixers": ["mla"],
    "feed_forwards": ["mlp"],
    "activation": "gelu",
    "qk_norm": True,
    "attention_gate": True,
    "tie_embeddings": True,
}
SCHEME_MUST_MATCH = {
    "query": "projected",
    "activation": "sigmoid",
    "key_norm": False,
    "window": 2,
    "heads": 2,
    "sublayers_per_block": 1,
    "value_norm": True,
    "score_scale": True,
    "split_queries": True,
    "key_share": 0.5,
}
KIMI = {"model.backbone": "kimi_linear", "model.mlp_width": 8}


def child(changes, parent=PARENT):
    places = {"train.init_from": str(parent), "data.corpus": str(SAMPLES / "store")}
    return validate(RunConfig, merge(STORED["config"], nest(places), nest(changes)))


def check(changes, parent=PARENT):
    check_parent(child(changes, parent), STORED["fingerprints"]["tokenizer"])


def parent_with(changes, tmp_path):
    folder = shutil.copytree(PARENT, tmp_path / "parent")
    (folder / "result.json").write_text(json.dumps(STORED | {"config": merge(STORED["config"], nest(changes))}))
    return folder


def test_every_setting_of_the_model_and_the_scheme_is_tried():
    assert sorted([*MAY_DIFFER, *MODEL_MUST_MATCH, "backbone", "kimi", "settings"]) == sorted(ModelConfig.model_fields)
    assert sorted(SCHEME_MUST_MATCH) == sorted(BlockSettings.model_fields)


@pytest.mark.parametrize("key", MAY_DIFFER)
def test_a_setting_that_leaves_the_weights_their_meaning_may_differ_on_either_side(key, tmp_path):
    change = {f"model.{key}": MAY_DIFFER[key]}
    check(change)
    check({}, parent_with(change, tmp_path))


def test_the_data_the_optimizer_and_the_labels_may_differ():
    check({"data.context": 32, "optimizer.name": "muon", "seed": 1, "variant": "ours", "residual.scheme": "block"})


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [("model", *change) for change in MODEL_MUST_MATCH.items()]
    + [("residual", *change) for change in SCHEME_MUST_MATCH.items()],
)
def test_any_other_setting_of_the_model_or_the_scheme_must_match(section, key, value):
    with pytest.raises(UserError, match=re.escape(f"train.init_from: {key} is {value} here, but")):
        check({f"{section}.{key}": value})


def test_the_backbone_and_its_own_settings_must_match(tmp_path):
    with pytest.raises(UserError, match="backbone is kimi_linear here, but dense"):
        check(KIMI)
    kimi_parent = parent_with(KIMI, tmp_path)
    check(KIMI, kimi_parent)
    with pytest.raises(UserError, match=r"kimi is .*'experts': 16"):
        check(KIMI | {"model.kimi.experts": 16}, kimi_parent)


def test_the_tokenizer_must_match():
    with pytest.raises(UserError, match="tokenizer is another here"):
        check_parent(child({}), "another")


def test_a_parent_of_another_scheme_is_refused_when_the_run_is_planned():
    with pytest.raises(UserError, match="scheme is full here, but block"):
        plan_run(child({"variant": "full"}))


(PRENORM_PARENT,) = SAMPLES.glob("study/runs/long-prenorm-*")


@pytest.mark.parametrize("residual", [{"scheme": "block", "split_queries": True}, {"scheme": "full", "key_share": 0.5}])
def test_attnres_begins_as_the_function_of_its_prenorm_parent(residual):
    def logits(changes):
        config = child(changes, PRENORM_PARENT)
        check_parent(config, STORED["fingerprints"]["tokenizer"])
        program = Program(config, 257, make_mesh({}, jax.devices()[:1]))
        return jax.jit(lambda weights: bind(program.model, weights)(np.arange(97, 109)[None]))(
            starting_weights(program)
        )

    np.testing.assert_allclose(logits({"residual": residual}), logits({"variant": "prenorm"}), atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"residual.value_norm": True}, "would not begin as"),
        ({"residual.window": 1}, "would not begin as"),
        ({"variant": "mhc"}, "scheme is mhc here, but prenorm"),
    ],
)
def test_what_would_begin_as_another_function_is_refused(changes, message):
    with pytest.raises(UserError, match=message):
        check(changes, PRENORM_PARENT)


def test_a_tied_table_must_keep_its_factor(tmp_path):
    tied = {"model.tie_embeddings": True}
    parent = parent_with(tied, tmp_path)
    with pytest.raises(UserError, match=r"needs model.embedding_scale: 2 here"):
        check(tied | {"optimizer.base_width": 32}, parent)
    check(tied | {"optimizer.base_width": 32, "model.embedding_scale": 2}, parent)
