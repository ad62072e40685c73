"""Fitting one of a study's further validation sets."""

import pandas as pd
import pytest

import analysis
from attnres_jax import UserError
from tests.analysis import invented
from tests.analysis.sources.support import change_run, select_from, tables_of


def scores(*place):
    """On `code` the variant is worse. The set `bpb` has no bits per byte, and a name that could pass for them."""
    loss = invented.planted_loss(*place, gain=0.8)
    code = {"loss": loss, "bits_per_byte": loss / 3, "fingerprint": "c"}
    return {"eval_corpora": {"code": code, "bpb": {"loss": loss + 1, "bits_per_byte": None, "fingerprint": "b"}}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return invented.plain_study(tmp_path_factory.mktemp("scored"), scores)


@pytest.fixture(scope="module")
def tables(folder, tmp_path_factory):
    return tables_of(folder, tmp_path_factory.mktemp("tables"))


@pytest.mark.parametrize(("header", "unit"), [("eval.code.bpb", "bits per byte"), ("eval.bpb.loss", "nats")])
def test_any_of_the_losses_is_fitted_from_a_folder_or_its_tables(folder, tables, header, unit):
    result = analysis.fit(folder, columns={"loss": header})
    found = result.to_dict()
    assert found["multipliers"]["block"]["value"] == pytest.approx(0.8, rel=1e-3)
    assert (found["loss_unit"], found["validation_set"]) == (unit, header.split(".")[1])
    assert sorted(result.runs.loss) == pytest.approx(sorted(pd.read_csv(tables / "results.csv")[header]))
    for source in (tables, tables / "results.csv"):
        assert analysis.fit(source, columns={"loss": header}).to_dict() == found


def test_the_main_loss_is_the_default(tables):
    assert analysis.fit(tables).multipliers.value["block"] == pytest.approx(1.25, rel=1e-3)


@pytest.mark.parametrize(
    ("header", "message"),
    [("eval.prose.loss", "Choose from: loss, eval.code.loss, eval.code.bpb"), ("eval.bpb.bpb", "no run has a value")],
)
def test_a_loss_that_is_not_there_is_refused(folder, header, message):
    with pytest.raises(UserError, match=message):
        analysis.fit(folder, columns={"loss": header})


def test_a_run_without_the_score_and_one_scored_on_other_text_are_refused(sample_study, sample_run):
    score = {"loss": 2.0, "bits_per_byte": 1.0, "fingerprint": "one"}
    for run in sample_study.glob("runs/*"):
        if run != sample_run:
            change_run(run, {"data": {"eval_corpora": {"code": "/home/me/code"}}}, eval_corpora={"code": score})
    with pytest.raises(UserError, match="no score on code: long block seed 0"):
        select_from(sample_study, loss="eval.code.loss")
    assert "/home/me" not in select_from(sample_study).runs.to_csv()

    change_run(sample_run, eval_corpora={"code": score | {"fingerprint": "other"}})
    with pytest.raises(UserError, match="differ in eval_set"):
        select_from(sample_study, loss="eval.code.loss")
    assert len(select_from(sample_study).runs) == 6
