"""A study's tables without its runs."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest

import analysis
from analysis.sources.reading import read_source
from analysis.sources.study_folder import read_study, write_results
from attnres_jax import UserError
from attnres_jax.records.metrics import read_metrics
from tests.analysis.sources.support import change_run, change_study, saved, select_from, tables_of, without_places
from tests.support.helpers import ROOT, SAMPLES

RESULTS = ROOT / "experiments/results/cpu"


def test_the_tables_alone_give_what_the_folder_gives(sample_study, sample_run, tmp_path):
    (copy := tmp_path / "copy").mkdir()
    write_results(read_study(sample_study), copy)
    whole, published = analysis.fit(sample_study), analysis.fit(copy)
    pd.testing.assert_frame_equal(whole.multipliers, published.multipliers)
    assert published.to_dict()["flop_convention"] == "full count"
    logged = [line.output_rms for line in read_metrics(sample_run) if line.output_rms][-1]
    drawn = [line.get_ydata() for line in published.figures()["dynamics"].axes[1].lines]
    assert any(np.allclose(values, logged, rtol=1e-12) for values in drawn)


def test_growth_is_the_last_block_over_the_first_with_an_interval_over_seeds(tmp_path):
    shutil.copy(RESULTS / "results.csv", tmp_path)
    rows = [
        {"variant": "prenorm", "size": "4x48", "seed": seed, "sublayer": sublayer, "hidden_rms": value}
        for seed, last in enumerate((4, 8, 16))
        for sublayer, value in enumerate((1, 3, 100, 100, last - 1, last + 1), 1)
    ]
    table = pd.DataFrame(rows).assign(output_rms=1, sublayer_grad_norm=0, depth_entropy=None)
    table.to_csv(tmp_path / "dynamics.csv", index=False)
    # The ratios are 2, 4 and 8, and 2^(4.303 / sqrt 3) is 5.595.
    assert re.search(r"PreNorm +4.00 \(0.71 to 22.38\) +1.00 \(1.00 to 1.00\) +-", repr(analysis.fit(tmp_path)))
    table.drop(columns="output_rms").to_csv(tmp_path / "dynamics.csv", index=False)
    with pytest.raises(UserError, match="no column output_rms"):
        analysis.fit(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"baseline": "block"},
        {"report": "ablation"},
        {"budgets": [1e7, 3.5e7]},
        {"allow_mismatch": ["warmup"]},
        {"learning_rates": [{"size": "long", "variant": "block", "lr": 0.03, "basis": "edge"}]},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_the_tables_give_the_studys_own_result(sample_study, sample_run, tmp_path, changes):
    usual = analysis.fit(sample_study).to_dict()
    change_study(sample_study, **changes)
    if "allow_mismatch" in changes:
        change_run(sample_run, warmup=0.2)
    own = without_places(analysis.fit(sample_study))
    assert own != usual

    copy = tables_of(sample_study, tmp_path / "copy")
    assert without_places(analysis.fit(copy)) == own
    assert without_places(analysis.fit(copy / "results.csv")) == own
    shutil.copy(sample_study / "study.json", copy)
    assert without_places(analysis.fit(copy)) == own


def test_columns_are_only_added_to_the_released_table(sample_study, tmp_path):
    released = (SAMPLES / "study/results.csv").read_text().splitlines()
    written = (tables_of(sample_study, tmp_path / "copy") / "results.csv").read_text().splitlines()
    assert all(line.startswith(f"{start},") for line, start in zip(written, released, strict=True))


def test_a_released_table_takes_the_design_and_the_variants_settings_from_the_manifest(sample_study):
    shutil.rmtree(sample_study / "runs")
    change_study(sample_study, baseline="block", variants={"prenorm": {}, "block": {"train": {"batch": 8}}})
    assert analysis.fit(sample_study).to_dict()["baseline"] == "block"
    selection = select_from(sample_study)
    assert list(map(str, selection.differences("prenorm", "block"))) == ["train.batch (8 against 4)"]
    assert selection.values_of("sublayers_per_block") == ["2"]


@pytest.mark.parametrize(
    "names", [("mean", "nan"), ("v2.", "Pre-Norm"), ("gate", "Gate"), ("# 1", "=a"), ("'-b", "07")]
)
def test_our_own_table_keeps_names_as_they_are(sample_study, tmp_path, names):
    study = read_study(sample_study)
    study.frame["variant"] = study.frame.variant.map(dict(zip(("prenorm", "block"), names, strict=True)))
    write_results(study, tmp_path)
    result = analysis.fit(tmp_path / "results.csv", baseline=names[1])
    assert result.runs.variant.value_counts().to_dict() == dict.fromkeys(names, 3)
    assert result.to_dict()["baseline"] == names[1]
    assert set(select_from(tmp_path / "results.csv", where=[f'variant == "{names[0]}"']).runs.variant) == {names[0]}


def test_other_settings_of_an_arm_are_known_from_the_records_and_from_the_tables(sample_study, tmp_path):
    assert select_from(sample_study).differences("prenorm", "block") == []
    for run in sample_study.glob("runs/*-block-*"):
        change_run(run, config={"optimizer": {"name": "muon", "weight_decay": 0.0}, "residual": {"heads": 2}})
    for source in (sample_study, tables_of(sample_study, tmp_path / "copy")):
        selection = select_from(source)
        assert list(map(str, selection.differences("prenorm", "block"))) == [
            "optimizer.name (muon against adamw)",
            "optimizer.weight_decay (0 against 0.1)",
        ]
        facts = [selection.values_of(key) for key in ("data.context", "steps", "tokenizer_name", "corpus_name")]
        assert facts == [["16"], ["10", "30", "90"], ["bytes"], ["store"]]


def test_the_curves_hold_every_logged_loss(sample_study, sample_run):
    curves = read_source(sample_study, {}, {}, [], False)[0].curves
    curve = curves[(curves.variant == "block") & (curves["size"] == "long")]
    lines = read_metrics(sample_run)
    assert list(curve.loss.dropna()) == [line.loss for line in lines if line.loss]
    assert list(curve.val_loss.dropna()) == [line.val_loss for line in lines if line.val_loss]
    assert curve.flops.max() == 107274240


def test_a_study_in_a_folder_named_paper_is_that_study(sample_study, tmp_path):
    (tmp_path / "sample/paper").mkdir()
    assert len(analysis.fit("paper").runs) == 20
    tables_of(sample_study, tmp_path / "sample/paper")
    result = analysis.fit("paper")
    assert len(result.runs) == 6
    assert any("not the published table" in warning for warning in result.warnings)


@pytest.fixture
def depth_table(sample_study, tmp_path):
    """The cells of a study's results.csv, which asks for a report of depth."""
    change_study(sample_study, report="depth", baseline="block")
    table = pd.read_csv(tables_of(sample_study, tmp_path / "copy") / "results.csv", dtype=str, keep_default_na=False)
    return table.assign(blocks=table["size"].factorize()[0] + 1)


def read_as_saved(text, tmp_path):
    (tmp_path / "saved.csv").write_text(text)
    return read_source(tmp_path / "saved.csv", {}, {}, [], False)[0]


@pytest.mark.parametrize(
    "save",
    [
        lambda table: table.rename(columns=str.upper).to_csv(index=False),
        lambda table: table.replace(r"(?<=\d)\.(?=\d)", ",", regex=True).to_csv(index=False, sep=";"),
        lambda table: "Our runs\n\n" + table[table.columns[::-1]].to_csv(index=False, lineterminator="\r\n"),
        lambda table: table.to_csv(index=False) + "Total,,0,1,1,1,9.9\n",
        lambda table: table.drop(columns="attnres_format").to_csv(index=False),
    ],
    ids=["capitals", "decimal commas", "title and other order", "total", "no format"],
)
def test_our_table_that_a_spreadsheet_saved_again_reads_the_same(depth_table, tmp_path, save):
    original = read_as_saved(depth_table.to_csv(index=False), tmp_path)
    again = read_as_saved(save(depth_table), tmp_path)
    assert again.design == original.design
    assert again.design.report == "depth"
    columns = original.frame.columns.drop("row")
    pd.testing.assert_frame_equal(again.frame[columns], original.frame[columns])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.rename(columns=lambda name: name.replace("_", " ").title()), "'Eval Set' was 'eval_set'"),
        (lambda table: table.rename(columns={"study.report": "study_report"}), "was 'study.report'"),
        (lambda table: table.drop(columns="study.report"), "has lost its 'study.report'"),
        (lambda table: table.assign(flops=table.flops.astype(float).map("{:.2E}".format)), "has rounded the flops"),
        (lambda table: table.assign(blocks="two"), "row 2: 'two' in the column 'blocks' is not a number"),
    ],
    ids=["words", "one header", "no report", "rounded", "text"],
)
def test_our_table_that_lost_something_is_refused_with_the_cause(depth_table, tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        read_as_saved(change(depth_table).to_csv(index=False), tmp_path)


def test_a_column_added_to_our_table_gets_a_role_only_on_request(depth_table, tmp_path):
    path = saved(depth_table.assign(val_loss=np.arange(6) / 4 + 1.5), tmp_path / "added.csv")
    assert sorted(select_from(path).runs.loss) == sorted(depth_table.loss.astype(float))
    assert sorted(select_from(path, loss="val_loss").runs.loss) == [1.5, 1.75, 2, 2.25, 2.5, 2.75]
