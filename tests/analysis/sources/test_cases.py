"""Invented tables with a known answer, each after a kind of file that is easy to misread."""

import json
import math

import pandas as pd
import pytest

import analysis
from analysis.sources.reading import read_source
from analysis.sources.run_table import LossUnit
from attnres_jax import UserError
from tests.analysis.sources.support import CASES, saved, says, tables_of


def only_multiplier(result):
    (multiplier,) = result.to_dict()["multipliers"].values()
    return multiplier


def only_gaps(result):
    (gaps,) = result.to_dict()["gaps"].values()
    return gaps


def test_checkpoints_of_one_run_per_arm_give_no_verdict():
    result = analysis.fit(CASES / "checkpoints_one_seed.csv")
    assert result.runs.run.nunique() == 2
    assert says(result, "checkpoints")
    assert {one["verdict"] for one in result.to_dict()["multipliers"].values()} <= {"inconclusive", None}


def test_a_swept_batch_size_is_named_and_its_best_value_counts():
    result = analysis.fit(CASES / "lr_and_batch.csv")
    assert only_multiplier(result)["value"] == pytest.approx(1.0, abs=1e-6)
    assert says(result, "batch_size")


def test_a_rate_at_which_most_seeds_diverge_cannot_win():
    result = analysis.fit(CASES / "lr_survivor.csv")
    assert set(result.runs.lr) == {0.004}
    assert only_multiplier(result)["value"] == pytest.approx(1.0, abs=0.02)
    assert says(result, "lr 0.008")


def test_arms_with_other_params_are_paired_by_tokens():
    result = analysis.fit(CASES / "paired_by_tokens.csv")
    assert only_multiplier(result)["method"].startswith("paired")
    assert only_multiplier(result)["seeds_needed"] is None
    assert [gap["value"] for gap in only_gaps(result)] == pytest.approx([-0.0366] * 4)


def test_a_table_without_tokens_gives_its_gaps():
    result = analysis.fit(CASES / "params_only.md", perplexity=True)
    assert result.to_dict()["fits"] == {}
    assert [gap["size"] for gap in only_gaps(result)] == ["100M", "300M", "900M"]
    assert [gap["value"] for gap in only_gaps(result)] == pytest.approx([-0.0371, -0.0335, 0.0148], abs=1e-4)


@pytest.mark.parametrize("dropped", [[], ["tokens"]])
def test_a_table_of_one_size_gives_its_gap(tmp_path, dropped):
    table = pd.read_csv(CASES / "one_size.csv").drop(columns=dropped)
    (gap,) = only_gaps(analysis.fit(saved(table, tmp_path / "runs.csv")))
    assert [gap["value"], gap["low"], gap["high"]] == pytest.approx([-0.0220, -0.0344, -0.0096], abs=1e-4)


def test_the_z_loss_is_not_the_loss():
    losses = [run["results"][0]["loss"] for run in json.loads((CASES / "z_loss.json").read_text())]
    assert list(analysis.fit(CASES / "z_loss.json").runs.loss) == losses


def test_bits_per_byte_are_a_loss_and_come_before_the_training_loss(tmp_path):
    with_training_loss = pd.read_csv(CASES / "bpb.csv").assign(train_loss=math.pi)
    for path in (CASES / "bpb.csv", saved(with_training_loss, tmp_path / "runs.csv")):
        assert analysis.fit(path).fits.alpha["all"] == pytest.approx(0.050, abs=5e-4)
        assert read_source(path, {}, {}, [], False)[0].loss_unit == LossUnit.BITS_PER_BYTE


def test_a_change_in_brackets_does_not_hide_the_loss():
    runs = analysis.fit(CASES / "annotated_cells.md").runs
    assert list(runs.loss[runs.variant == "ours"]) == [3.690, 3.291, 2.942]


@pytest.mark.parametrize("status", ["TIMEOUT", "cancelled", "CANCELLED by 7", "error", "parked", "not finished"])
def test_only_a_finished_run_is_fitted(tmp_path, status):
    table = pd.read_csv(CASES / "blown_up_clean.csv").assign(status=[status, *["COMPLETED"] * 29])
    result = analysis.fit(saved(table, tmp_path / "runs.csv"))
    assert len(result.runs) == 29
    assert says(result, f"row 2 ({status.lower()})")
    assert says(result, f"unknown status '{status}'") == (status in ("parked", "not finished"))


SPARSE = pd.read_csv(CASES / "sparse_evaluations.csv")
SPARSE_GAP = "-0.0306 nats (95% interval -0.0335 to -0.0278) at step 2k."


def in_one_line(result):
    return " ".join(result.summary().split())


@pytest.mark.parametrize(
    "table",
    [
        SPARSE,
        SPARSE.drop(columns="run").assign(lr=1 / SPARSE.step),
        pd.concat([SPARSE, SPARSE[SPARSE.step == 2000].assign(step=2250, val_loss=None)]),
        pd.concat([SPARSE, SPARSE.dropna().assign(val_loss=None)]),
    ],
    ids=["as it is", "with a schedule", "logged after the last evaluation", "with a row of training at each step"],
)
def test_a_step_without_an_evaluation_is_no_lost_run(tmp_path, table):
    result = analysis.fit(saved(table, tmp_path / "log.csv"))
    assert SPARSE_GAP in in_one_line(result)
    assert result.to_dict()["lost_runs"] == []
    assert "lost" not in repr(result)


def test_a_run_whose_last_evaluation_gave_no_loss_is_lost(tmp_path):
    table = SPARSE.assign(val_loss=SPARSE.val_loss.mask((SPARSE.run == "trellis-2") & (SPARSE.step == 2000)))
    lost = analysis.fit(saved(table, tmp_path / "log.csv")).to_dict()["lost_runs"]
    assert [(run["variant"], run["seed"]) for run in lost] == [("trellis", "2")]


def test_seeds_are_numbers_in_runs_and_in_curves(sample_study, tmp_path):
    assert len(analysis.fit(CASES / "blown_up_clean.csv").runs.query("seed == 0")) == 10
    for source in (sample_study, [sample_study, tables_of(sample_study, tmp_path / "tables")]):
        result = analysis.fit(source)
        assert len(result.runs.query("seed == 0")) == 6
        assert len(result.curves.merge(result.runs, on=["variant", "size", "seed"])) == len(result.curves) > 0


def test_a_chart_from_weights_and_biases_gives_its_runs():
    result = analysis.fit(CASES / "chart_export.csv")
    assert SPARSE_GAP in in_one_line(result)
    runs = ["variant", "seed", "step", "loss"]
    pd.testing.assert_frame_equal(result.runs[runs], analysis.fit(CASES / "sparse_evaluations.csv").runs[runs])


@pytest.mark.parametrize("header", ["eval/riddles_len_norm", "riddles", "eval/long_context"])
@pytest.mark.parametrize("seeds", [1, 3])
def test_a_benchmark_score_is_no_setting(tmp_path, header, seeds):
    table = pd.read_csv(CASES / "scores_as_settings.csv").rename(columns={"eval/riddles_len_norm": header})
    if seeds == 1:
        table = table[table.seed == 1].assign(**{header: [0.2, 0.3, 0.3, 0.2, 0.2, 0.3, 0.2, 0.3, 0.3, 0.2]})
    result = analysis.fit(saved(table, tmp_path / "runs.csv"))
    assert only_multiplier(result)["value"] == pytest.approx(1.394, abs=5e-4 if seeds == 3 else 0.02)
    assert len(result.runs) == len(table)
    assert header not in repr(result)


def test_a_fraction_that_each_variant_keeps_is_a_setting(tmp_path):
    table = pd.read_csv(CASES / "scores_as_settings.csv")
    table["gamma"] = table.variant.map({"baseline": 0.5, "trellis": 0.25})
    for rows in (table, table[table.seed == 1]):
        assert "gamma (0.25 against 0.5)" in in_one_line(analysis.fit(saved(rows, tmp_path / "runs.csv")))


def test_a_table_in_a_code_block_is_found_beside_a_markdown_table():
    assert list(analysis.fit(CASES / "notebook.md").runs.loss) == [1.1, 1.0469, 0.9917, 0.9439]


def test_results_that_a_list_labels_are_offered_by_that_label():
    with pytest.raises(UserError, match=r"--column 'loss=results\.sets/news/part-0\.tar\.loss'"):
        analysis.fit(CASES / "results_keyed_by_list.json")
    result = analysis.fit(CASES / "results_keyed_by_list.json", columns={"loss": "results.sets/code/part-0.tar.loss"})
    assert list(result.runs.loss[:3]) == [2.7635, 2.4945, 2.2453]
