import re
import subprocess
import sys

import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.base.settings import validate
from attnres_jax.config import OptimizerConfig, RunConfig
from experiments.presets import presets
from sweeps.planning import identity
from sweeps.planning.layering import read_document
from sweeps.planning.runs import load_run, repetition_warning
from sweeps.planning.study import load_study
from tests.support.helpers import MICRO, ROOT, write_yaml

STUDY = """
base:
  model: {heads: 2}
  train: {tokens_per_param: 2}
  optimizer: {lr: 3e-3}
  residual: {sublayers_per_block: 3}
sizes:
  1.50: {model: {blocks: 2, width: 8}}
  off: {model.blocks: 2, model.width: 16, train.steps: 1e2}
variants:
  prenorm:
  block:
  mine: {residual: {scheme: block, sublayers_per_block: 4}}
seeds: [0, 010]
"""


def study_of(tmp_path, text=STUDY, assignments=()):
    (tmp_path / "study.yaml").write_text(text)
    return load_study(read_document(str(tmp_path / "study.yaml"), ["studies"]), assignments)


def preset(name, *assignments):
    return load_study(read_document(name, ["studies"]), assignments, need_corpus=False)


def tiny(*assignments):
    return load_run(read_document("tiny", ["runs"]), assignments)


def test_a_study_expands_to_sizes_by_variants_by_seeds(tmp_path):
    runs = {run.name: run for run in study_of(tmp_path).reported_runs()}
    assert len(runs) == len({run.identity for run in runs.values()}) == 12
    assert runs["1.50 block seed 10"].config.optimizer.lr == 0.003
    assert runs["off mine seed 0"].account.steps == 100
    assert [runs[f"off {name} seed 0"].account.sublayers_per_block for name in ("prenorm", "block", "mine")] == [
        None,
        3,
        4,
    ]


def test_set_wins_over_every_layer_and_picks_entries(tmp_path):
    study = study_of(tmp_path, assignments=["train.steps=7", "variants=[prenorm,mine]", "sizes=['1.50']", "seeds=[5]"])
    assert [(run.name, run.account.steps) for run in study.reported_runs()] == [
        ("1.50 prenorm seed 5", 7),
        ("1.50 mine seed 5", 7),
    ]


def test_budgets_make_an_isoflop_grid(tmp_path):
    study = study_of(tmp_path, assignments=["budgets=[1e10, 1e11]"])
    flops = [study.cells[size, "prenorm"].account.flops for size in study.sizes]
    assert flops == pytest.approx([1e10, 1e10, 1e11, 1e11], rel=0.01)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds:", "seedz:", "unknown key 'seedz'. Did you mean 'seeds'?"),
        ("heads: 2", "haeds: 2", "unknown key 'model.haeds'. Did you mean 'heads'?"),
        ("optimizer: {lr: 3e-3}", "lr: 3e-3", "Did you mean 'optimizer.lr'?"),
        ("sublayers_per_block: 3", "sublayer_per_block: 3", "Did you mean 'sublayers_per_block'?"),
        ("  block:", "  blok:", "Did you mean 'block'?"),
        ("lr: 3e-3", "lr: fast", "optimizer.lr: should be a valid number, got 'fast'"),
        ("lr: 3e-3", "lr: .nan", "optimizer.lr"),
        ("heads: 2", "heads: true", "model.heads: should be a valid integer"),
        ("heads: 2", "heads: 3", "heads (3) must divide width (8)"),
        ("heads: 2", "heads: 2, heads: 4", "line 3: duplicate key 'heads'"),
        ("model.blocks: 2", "model.blocks: 2, model: {blocks: 3}", "duplicate key 'model.blocks'"),
        ("[0, 010]", "[1, 1]", "1 is listed twice"),
        ("  model: {heads", "\tmodel: {heads", "not tabs"),
        ("base:", "format: 99\nbase:", "has format 99"),
        ("base:", "model: {heads: 2}\nbase:", "Put it under `base`"),
        ("base:", "base:\n  seed: 3", "through its 'seeds'"),
        ("base:", "base:\n  data: {corpus: nowhere}", "does not exist"),
        ("base:", "base:\n  data: {context: 9000000, eval_tokens: 9000000}", "too small"),
        ("  prenorm:", "  prenorm: {residual: {window: 2}}", "unknown key 'residual.window'"),
        ("  block:", "  block: {train: {steps: 3}}", "differ in tokens"),
        ("  block:", "  block: {optimizer: {warmup: 0.3}}", "differ in warmup"),
        ("  block:", "  block: {data: {eval_tokens: 640}}", "differ in eval_set"),
        ("base:", "tuning: {protocol: equal, lrs: [1, 2, 3], seeds: [0]}\nbase:", "must differ from the reported"),
    ],
)
def test_a_fault_in_a_study_gets_a_message_that_names_it(tmp_path, old, new, message):
    assert old in STUDY
    with pytest.raises(UserError, match=re.escape(message)):
        study_of(tmp_path, STUDY.replace(old, new, 1))


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        ("model.kv_heads=3", "must divide heads"),
        ("model.head_dim=5", "must be even"),
        ("model.backbone=kimi_linear", "no use for 'kv_heads'"),
        ("model.kimi.experts=16", "no use for 'kimi'"),
        ("model.kimi.experts=4", "exceeds experts"),
        ("model.vocab_size=100", "below the corpus's"),
        ("variant=block residual.heads=5", "must divide the width"),
        ("variant=full residual.sublayers_per_block=2", "unknown key"),
        ("variant=full residual.query=none residual.key_norm=false", "no meaning"),
        ("variant=mrla residual.head_size=5", "must divide the width"),
        ("variant=mhc_lite residual.streams=9", "residual.streams"),
        ("train.accumulate=3", "must divide batch"),
        ("train.accumulate=4 mesh.fsdp=8", "mesh.fsdp (8) x train.accumulate (4)"),
        ("mesh.fsdp=3", "must divide model.width"),
        ("mesh.tensor=4", "must divide model.kv_heads"),
        ("mesh.expert=2", "needs a model with experts"),
        ("mesh.stage=2 mesh.tensor=2", "not with tensor or expert"),
        ("mesh.stage=4 pipeline.virtual_stages=3", "exceeds model.blocks"),
        ("mesh.stage=4 pipeline.microbatches=2", "multiple of mesh.stage"),
        ("pipeline.microbatches=2", "need mesh.stage"),
        ("optimizer.cooldown=0.5", "needs `schedule: wsd`"),
        ("optimizer.schedule=wsd optimizer.cooldown=0.95", "more than 1"),
        ("train.init_from=nowhere", "nowhere is not a run's folder"),
        ("plugins=[nowhere.py]", "not a Python file"),
        ("train.steps", "KEY=VALUE"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_when_read(assignments, message):
    with pytest.raises(UserError, match=re.escape(message)):
        tiny(*assignments.split())


def test_a_rate_that_tuning_would_override_is_refused():
    with pytest.raises(UserError, match="tuning chooses"):
        preset("gpu", "optimizer.lr=0.001")
    assert preset("gpu", "optimizer.lr=0.001", "tuning=null").reported_runs()[0].config.optimizer.lr == 0.001


def test_identity_ignores_labels_mesh_checkpoints_logging_and_spelled_out_defaults():
    same = [
        "size=other",
        "mesh.fsdp=2",
        "checkpoint.every=7",
        "logging.every=3",
        "optimizer.b1=0.9",
        "train.tokens=30720",
    ]
    assert tiny(*same, "variant=renamed", "residual.scheme=prenorm").identity == tiny().identity


def test_identity_follows_every_setting_that_matters(monkeypatch):
    changes = ["seed=1", "variant=full", "variant=block", "optimizer.lr=0.011", "train.steps=61", "data.eval_tokens=64"]
    changes += ["model.dtype=bfloat16", "optimizer.queries.lr_scale=2", "variant=block residual.sublayers_per_block=3"]
    identities = {tiny(*change.split()).identity for change in ["", *changes]}
    monkeypatch.setattr(identity, "NUMERICS_VERSION", 0)
    assert len(identities | {tiny().identity}) == len(changes) + 2


def test_identity_follows_the_corpus_and_not_its_path(tmp_path):
    for name, letter in (("a", "x"), ("b", "x"), ("c", "y")):
        (tmp_path / name).write_text(letter * 5000)
    a, b, c = (tiny(f"data.corpus={tmp_path / name}").identity for name in "abc")
    assert a == b != c


def test_identity_survives_a_later_setting_with_a_default():
    class LaterOptimizer(OptimizerConfig):
        novelty: float = 0.5

    class LaterRun(RunConfig):
        optimizer: LaterOptimizer = LaterOptimizer()
        section: LaterOptimizer = LaterOptimizer()

    now, later = (identity.defining_settings(validate(cls, MICRO), 10, {}) for cls in (RunConfig, LaterRun))
    assert now == later


def test_repeating_data_gives_a_warning(tmp_path):
    (tmp_path / "text").write_text("x" * 16_170)
    run = tiny(f"data.corpus={tmp_path / 'text'}")
    assert run.epochs == pytest.approx(2.0, abs=0.01)
    assert "2 epochs" in repetition_warning([run])
    assert repetition_warning([tiny()]) is None


def test_paths_start_at_the_study_file(tmp_path):
    (tmp_path / "text.txt").write_text("x" * 5000)
    study = study_of(tmp_path, STUDY.replace("base:", "base:\n  data: {corpus: text.txt}"))
    assert study.reported_runs()[0].store.lengths["train"] == 4751


def test_editing_a_plugin_changes_its_runs_and_not_the_baselines(tmp_path):
    plugin = tmp_path / "own_scheme.py"
    plugin.write_text((ROOT / "examples/own_scheme.py").read_text())
    study = study_of(tmp_path, (ROOT / "examples/own_scheme.yaml").read_text())
    before = [run.identity for run in study.reported_runs()]
    plugin.write_text(plugin.read_text().replace("carry + output", "carry - output"))
    assert [run.identity == old for run, old in zip(study.reported_runs(), before, strict=True)] == [True, False]


@pytest.mark.parametrize("name", sorted(presets("studies")))
def test_every_preset_plans_without_its_corpus_and_states_its_cost(name):
    study = preset(name)
    assert "Hardware and cost" in study.config.description
    runs = study.reported_runs()
    assert repetition_warning(runs) is None
    assert runs[0].store is not None or "attnres prepare" in study.config.description


def test_quickstart_has_fifteen_runs_and_block_is_never_full():
    runs = preset("quickstart").reported_runs()
    assert len(runs) == 15
    assert all(run.account.sublayers_per_block >= 2 for run in runs if run.config.variant == "block")


def test_the_cpu_study_spans_a_hundredfold_and_repeats_no_data():
    runs = load_study(read_document("cpu", ["studies"]), []).reported_runs()
    for variant in {run.config.variant for run in runs}:
        flops = [run.account.flops for run in runs if run.config.variant == variant]
        assert len(flops) == 15 and max(flops) > 100 * min(flops)
    assert max(run.epochs for run in runs) < 1


def test_the_paper_presets_have_the_published_parameter_counts():
    for run in preset("paper").reported_runs():
        assert run.account.params == pytest.approx(float(run.config.size.removesuffix("M")) * 1e6, rel=0.02)
    for assignments in ([], ["variant=prenorm"]):
        large = load_run(read_document("kimi_48b", ["runs"]), assignments, need_corpus=False).account
        assert large.total_params == pytest.approx(49.1e9, rel=0.002)
        assert large.params == pytest.approx(2.73e9, rel=0.002)
        assert large.params + large.params_by_part["head"] == pytest.approx(3.11e9, rel=0.002)
    for run in preset("grid", "variants=[prenorm]").reported_runs():
        assert (run.account.params, run.account.flops) == pytest.approx((2.3e8, 6.5e19), rel=0.03)


def test_planning_starts_no_backend(tmp_path):
    study = write_yaml(
        tmp_path / "s.yaml", {"base": MICRO, "sizes": ["a"], "variants": ["mhc", "block", "denseformer"]}
    )
    script = (
        "from sweeps.planning import plan; import sweeps.running.sweep; from jax._src import xla_bridge;"
        f"plan.plan('kimi_48b', [], False, None, 0.4); plan.plan({str(study)!r}, [], True, None, 0.4);"
        "assert not xla_bridge.backends_are_initialized()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
