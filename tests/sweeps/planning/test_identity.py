"""Which settings a run's identity follows. The lists here are written out, and do not read the marks on the fields.

A new setting fails these tests until it has been put in one of them.
"""

import functools
import shutil

import pytest

from attnres_jax.base.settings import validate
from attnres_jax.config import OptimizerConfig, RunConfig
from attnres_jax.residuals.registry import BUILT_IN
from sweeps.planning import identity
from sweeps.planning.layering import Document, flatten, read_document
from sweeps.planning.runs import load_run
from sweeps.planning.study import load_study
from tests.support.helpers import MICRO, ROOT, SAMPLES

# It trains on 10 x 8 x 16 = 1280 tokens.
BASE = {
    "model": {"blocks": 4, "width": 8, "heads": 2},
    "data": {"corpus": str(SAMPLES / "store"), "context": 16},
    "train": {"batch": 8, "steps": 10},
}
KIMI = "model.backbone=kimi_linear model.mlp_width=8"
PIPELINE = "mesh.stage=2"
LIKE_THE_SAMPLE = "model.blocks=1 model.heads=1"

# Each setting has another value and, after it, whatever else must be set on both sides for that value to be valid.
IGNORED = {
    "data.eval_corpora.code": "stdlib",
    "variant": "renamed residual.scheme=prenorm",
    "size": "renamed",
    "plugins": "[tests/__init__.py]",  # The run does not use a plugin's scheme.
    "model.depth_backend": "xla",
    "train.accumulate": "2",
    "train.gather_once": "false",
    "mesh.data": "2",
    "mesh.fsdp": "2",
    "mesh.tensor": "2",
    "mesh.expert": f"2 {KIMI}",
    "mesh.stage": "2",
    "pipeline.virtual_stages": f"2 {PIPELINE}",
    "pipeline.microbatches": f"4 {PIPELINE}",
    "pipeline.cache": f"false {PIPELINE}",
    "checkpoint.every": "7",
    "checkpoint.keep": "3",
    "checkpoint.minutes": "3",
    "checkpoint.share_trunk": "true optimizer.schedule=wsd optimizer.warmup_steps=2",
    "logging.every": "3",
    "logging.eval_every": "3",
    "logging.diagnostics_every": "null",
    "logging.tensorboard": "true",
    "logging.wandb_project": "mine",
    "logging.profile_step": "2",
    "logging.peak_flops": "1e12",
}
FOLLOWED = {
    "seed": "1",
    "residual.scheme": "full",
    "model.backbone": "kimi_linear model.mlp_width=8",
    "model.mixers": "[attention,kda]",
    "model.feed_forwards": "[moe] model.mlp_width=8",
    "model.activation": "gelu",
    "model.qk_norm": "true",
    "model.attention_gate": "true",
    "model.sliding_window": "4",
    "model.tie_embeddings": "true",
    "model.rope_scaling.factor": "2",
    "model.rope_scaling.original_context": "8",
    "model.rope_scaling.slow_turns": "2",
    "model.rope_scaling.fast_turns": "2",
    "model.kimi.decay_bound": f"-5 {KIMI}",
    "data.mask_documents": "true",
    "model.blocks": "3",
    "model.width": "16",
    "model.heads": "4",
    "model.kv_heads": "1",
    "model.head_dim": "6",
    "model.mlp_width": "12",
    "model.vocab_size": "300",
    "model.dtype": "bfloat16",
    "model.remat": "true",
    "model.embedding_scale": "0.5",
    "model.norm_eps": "1e-5",
    "model.rope_base": "500",
    "model.kimi.experts": f"16 {KIMI}",
    "model.kimi.active_experts": f"2 {KIMI}",
    "model.kimi.route_scale": f"1 {KIMI}",
    "model.kimi.balance_rate": f"0 {KIMI}",
    "model.kimi.chunk": f"8 {KIMI}",
    "data.corpus": "stdlib",
    "data.context": "8",
    "data.eval_tokens": "64",
    "train.batch": "4",
    "train.steps": "11",
    "train.tokens": "2560",
    "train.tokens_per_param": "2",
    "train.flops": "1e9",
    "train.init_from": f"tests/samples/format_1/study {LIKE_THE_SAMPLE} size=long",
    "optimizer.name": "muon",
    "optimizer.lr": "0.01",
    "optimizer.b1": "0.8",
    "optimizer.b2": "0.99",
    "optimizer.eps": "1e-6",
    "optimizer.weight_decay": "0",
    "optimizer.clip": "2",
    "optimizer.schedule": "wsd",
    "optimizer.warmup": "0.2",
    "optimizer.warmup_steps": "2",
    "optimizer.base_width": "4",
    "optimizer.cooldown": "0.3 optimizer.schedule=wsd",
    "optimizer.final_lr": "0",
    "optimizer.qk_clip": "100",
    "optimizer.queries.name": "muon",
    "optimizer.queries.lr_scale": "2",
    "optimizer.queries.weight_decay": "0.1",
}
ATTNRES = {"query": "projected", "activation": "sigmoid", "key_norm": "false", "window": "2", "heads": "2"}
ATTNRES |= {"value_norm": "true", "score_scale": "true", "split_queries": "true", "key_share": "0.5"}
# An identity follows every setting of a scheme. The schemes that are not named have none.
FOLLOWED_BY_SCHEME = {
    "full": ATTNRES,
    "block": ATTNRES | {"sublayers_per_block": "3"},
    "hc": {"streams": "2"},
    "mhc": {"streams": "2"},
    "mhc_lite": {"streams": "2"},
    "layerscale": {"init": "0.5"},
    "mrla": {"head_size": "2"},
    "gated_residual": {"streams": "2", "rank_divisor": "4"},
    "identity_hc": {"streams": "2"},
    "muddformer": {"hidden_multiple": "64", "mixing_norms": "false"},
    "highway": {"total_gate": "null"},
    "shortcuts": {"unet": "false"},
    "depth_scaled": {"base_blocks": "4"},
}


@pytest.fixture(autouse=True)
def in_the_repository(monkeypatch):
    monkeypatch.chdir(ROOT)


@functools.cache
def run_with(*assignments):
    return load_run(Document("base", BASE, ROOT), assignments, need_corpus=False)


def without_and_with(key, entry):
    value, *context = entry.split()
    before = run_with(*context)
    after = run_with(*context, f"{key}={value}")
    assert flatten(before.config.model_dump()).get(key) != flatten(after.config.model_dump())[key]
    return before, after


def test_every_setting_is_in_exactly_one_list():
    settings = flatten(run_with("residual.scheme=prenorm", "data.eval_corpora.code=stdlib").config.model_dump())
    assert sorted([*IGNORED, *FOLLOWED]) == sorted(settings)
    for name, scheme in BUILT_IN.items():
        assert FOLLOWED_BY_SCHEME.get(name, {}).keys() == scheme.settings_class.model_fields.keys(), name


@pytest.mark.parametrize("key", IGNORED)
def test_identity_ignores(key):
    before, after = without_and_with(key, IGNORED[key])
    assert before.identity == after.identity


@pytest.mark.parametrize("key", FOLLOWED)
def test_identity_follows(key):
    before, after = without_and_with(key, FOLLOWED[key])
    assert before.identity != after.identity


def test_each_scheme_and_each_of_its_settings_has_an_identity_of_its_own():
    runs = [run_with(f"variant={name}") for name in BUILT_IN]
    for name, settings in FOLLOWED_BY_SCHEME.items():
        runs += [run_with(f"variant={name}", f"residual.{key}={value}") for key, value in settings.items()]
    assert len({run.identity for run in runs}) == len(runs)


def test_identity_follows_the_length_and_not_its_unit():
    account = run_with().account
    per_param = 1280 / account.params_by_part["backbone"]
    for length in ("train.tokens=1280", f"train.tokens_per_param={per_param}", f"train.flops={account.flops}"):
        assert run_with(length).identity == run_with().identity, length


def test_identity_ignores_a_default_that_is_spelled_out():
    assert run_with("optimizer.b1=0.9").identity == run_with().identity
    assert run_with("variant=block", "residual.heads=1").identity == run_with("variant=block").identity


def test_identity_follows_the_version_of_the_numerics(monkeypatch):
    before = run_with().identity
    monkeypatch.setattr(identity, "NUMERICS_VERSION", 0)
    assert run_with.__wrapped__().identity != before


def test_identity_follows_the_corpus_and_not_its_path(tmp_path):
    for name, letter in (("a", "x"), ("b", "x"), ("c", "y")):
        (tmp_path / name).write_text(letter * 5000)
    a, b, c = (run_with(f"data.corpus={tmp_path / name}").identity for name in "abc")
    assert a == b != c


def test_identity_follows_the_parent_and_not_its_path(tmp_path):
    (parent,) = SAMPLES.glob("study/runs/short-prenorm-*")
    (other,) = SAMPLES.glob("study/runs/medium-prenorm-*")
    copy = shutil.copytree(parent, tmp_path / "copy")
    a, b, c = (run_with(f"train.init_from={folder}").identity for folder in (parent, copy, other))
    assert a == b != c


def test_identity_survives_a_later_setting_with_a_default():
    class LaterOptimizer(OptimizerConfig):
        novelty: float = 0.5

    class LaterRun(RunConfig):
        optimizer: LaterOptimizer = LaterOptimizer()
        section: LaterOptimizer = LaterOptimizer()

    now, later = (identity.defining_settings(validate(cls, MICRO), 10, {}) for cls in (RunConfig, LaterRun))
    assert now == later


def test_editing_a_plugin_changes_its_runs_and_not_the_baselines(tmp_path):
    plugin = tmp_path / "own_scheme.py"
    plugin.write_text((ROOT / "examples/own_scheme.py").read_text())
    study_file = shutil.copy(ROOT / "examples/own_scheme.yaml", tmp_path)
    study = load_study(read_document(study_file, ["studies"]), [])
    before = [run.identity for run in study.reported_runs()]
    plugin.write_text(plugin.read_text().replace("carry + output", "carry - output"))
    edited = load_study(read_document(study_file, ["studies"]), [])
    assert [run.identity == old for run, old in zip(edited.reported_runs(), before, strict=True)] == [True, False]
    # A study that was planned before the edit goes on naming the code that it was planned with.
    last = study.reported_runs()[-1]
    at_its_own_rate = study.run(last.config.size, last.config.variant, last.config.seed, last.config.optimizer.lr)
    assert at_its_own_rate.identity == before[-1]
