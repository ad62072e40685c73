import re

import pytest

from attnres_jax.base.errors import UserError
from sweeps.planning.layering import read_document
from sweeps.planning.study import load_study, warn_of_design
from tests.support.helpers import write_yaml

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
        ("base:", "name:\N{NO-BREAK SPACE}a\nbase:", "no-break spaces"),
        ("base:", "format: 99\nbase:", "has format 99"),
        ("base:", "model: {heads: 2}\nbase:", "Put it under `base`"),
        ("base:", "base:\n  seed: 3", "through its 'seeds'"),
        ("base:", "base:\n  data: {corpus: nowhere}", "does not exist"),
        ("base:", "base:\n  data: {context: 9000000, eval_tokens: 9000000}", "too small"),
        ("  prenorm:", "  prenorm: {residual: {window: 2}}", "unknown key 'residual.window'"),
        ("  block:", "  block: {train: {steps: 3}}", "differ in tokens"),
        ("  block:", "  block: {optimizer: {warmup: 0.3}}", "differ in warmup"),
        ("  block:", "  block: {data: {eval_tokens: 640}}", "differ in eval_set"),
        ("  block:", "  block: {optimizer: {schedule: wsd}}", "differ in schedule"),
        ("model.width: 16,", "model.width: 16, data.context: 32,", "off prenorm and 1.50 prenorm differ in packing"),
        ("base:", "tuning: {protocol: equal, lrs: [1, 2, 3], seeds: [0]}\nbase:", "must differ from the reported"),
    ],
)
def test_a_fault_in_a_study_gets_a_message_that_names_it(tmp_path, old, new, message):
    assert old in STUDY
    with pytest.raises(UserError, match=re.escape(message)):
        study_of(tmp_path, STUDY.replace(old, new, 1))


def test_a_rate_that_tuning_would_override_is_refused(tmp_path):
    tuned = STUDY + "tuning: {protocol: equal, lrs: [1, 2, 3]}"
    with pytest.raises(UserError, match="tuning chooses"):
        study_of(tmp_path, tuned, ["optimizer.lr=0.001"])
    assert (
        study_of(tmp_path, tuned, ["optimizer.lr=0.001", "tuning=null"]).reported_runs()[0].config.optimizer.lr == 0.001
    )


def test_paths_start_at_the_study_file(tmp_path):
    (tmp_path / "text.txt").write_text("x" * 5000)
    study = study_of(tmp_path, STUDY.replace("base:", "base:\n  data: {corpus: text.txt}"))
    assert study.reported_runs()[0].store.lengths["train"] == 4750


def test_allow_mismatch_admits_the_fields_that_it_names_and_no_others(tmp_path):
    unfair = STUDY.replace("  block:", "  block: {optimizer: {warmup: 0.3, schedule: wsd}}", 1)
    with pytest.raises(UserError, match="differ in warmup"):
        study_of(tmp_path, unfair, ["allow_mismatch=[schedule]"])
    assert len(study_of(tmp_path, unfair, ["allow_mismatch=[schedule, warmup]"]).cells) == 6


SHAPES = """
base: {model: {heads: 2}, train: {steps: 10}}
sizes:
  wide: {model: {blocks: 1, width: 16, mlp_width: 40}}
  deep: {model: {blocks: 2, width: 12, mlp_width: 25}}
variants: [prenorm, mhc_lite]
report: depth
"""


def test_shapes_need_equal_parameters_only_in_the_baseline(tmp_path):
    assert len(study_of(tmp_path, SHAPES).reported_runs()) == 4


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("sizes.deep.model.mlp_width=27", "equal parameters, within 2%, but wide has 2,992 and deep 3,156"),
        ("sizes.deep.train.steps=11", "equal tokens"),
        ("sizes.deep.model.blocks=1", "wide and deep are equally deep"),
    ],
)
def test_a_study_of_depth_refuses_shapes_that_differ_in_more(tmp_path, assignment, message):
    with pytest.raises(UserError, match=message):
        study_of(tmp_path, SHAPES, [assignment])


ISOFLOP = {
    "base": {"model": {"blocks": 2, "heads": 1}, "data": {"context": 16}},
    "sizes": {str(width): {"model.width": width} for width in (8, 16, 32, 64, 1024)},
    "variants": ["prenorm", "block"],
    "budgets": [1e10, 1e11],
}


def test_a_range_leaves_each_budget_its_sensible_sizes_and_without_one_the_others_are_named(tmp_path, capsys):
    def load(**more):
        return load_study(read_document(str(write_yaml(tmp_path / "grid.yaml", ISOFLOP, more)), []), [])

    limited = load(tokens_per_param_range=[1, 500])
    assert limited.sizes == ["8@1e+10", "16@1e+10", "32@1e+10", "16@1e+11", "32@1e+11", "64@1e+11"]
    assert all(1 <= run.account.tokens / run.account.params <= 500 for run in limited.cells.values())
    warn_of_design(load(budgets=[1e11]))
    assert re.findall(r"(\d+)@", capsys.readouterr().err) == ["8", "1024"]
    with pytest.raises(UserError, match=r"leaves the budget 1e\+10 only 1 size"):
        load(tokens_per_param_range=[10, 50])
    with pytest.raises(UserError, match="cells: the study has no size '8'"):
        load(budgets=[1e11], cells={"8": {"block": {"optimizer.lr": 1}}})
