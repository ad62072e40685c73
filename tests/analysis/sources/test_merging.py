"""Several folders or tables of one study."""

import json
import shutil

import pandas as pd
import pytest

import analysis
from attnres_jax import UserError
from tests.analysis.sources.support import CASES, change_run, change_study, saved, says, select_from, tables_of

LADDER = pd.read_csv(CASES / "blown_up_clean.csv")


def part_of(study, folder, keep):
    """Copies a study as if only the runs that pass `keep` had been asked for."""
    shutil.copytree(study, folder)
    runs = [run for run in json.loads((study / "study.json").read_text())["runs"] if keep(run)]
    change_study(folder, runs=runs, baseline=runs[0]["variant"])
    return folder


@pytest.fixture
def parts(sample_study, tmp_path):
    block = part_of(sample_study, tmp_path / "a", lambda run: run["variant"] == "block")
    prenorm = part_of(sample_study, tmp_path / "b", lambda run: run["variant"] == "prenorm")
    return [block, prenorm]


def test_the_parts_of_a_study_give_the_whole(sample_study, parts, tmp_path):
    whole = analysis.fit(sample_study).multipliers
    block_tables = tables_of(parts[0], tmp_path / "tables")
    for sources in (parts, [block_tables / "results.csv", parts[1]], [sample_study, block_tables, sample_study]):
        pd.testing.assert_frame_equal(analysis.fit(sources).multipliers, whole)


def test_a_run_in_two_sources_counts_once_and_fills_in_for_a_missing_one(sample_study, sample_run, tmp_path):
    tables = tables_of(sample_study, tmp_path / "tables")
    shutil.rmtree(sample_run)
    selection = select_from([sample_study, tables])
    assert (len(selection.runs), len(selection.lost)) == (6, 0)
    assert says(selection, "5 run(s) stand in more than one source")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"val_loss": 0.3}, "disagree about one run: long block seed 0 of .* has the loss 0.3, but"),
        ({"status": "diverged", "val_loss": None}, "has the status diverged, but"),
        ({"seed": 1, "config": {"optimizer": {"b2": 0.99}}}, "block at size long has optimizer.b2 0.9"),
    ],
)
def test_sources_that_contradict_each_other_are_refused(sample_study, sample_run, tmp_path, changes, message):
    tables = tables_of(sample_study, tmp_path / "tables")
    change_run(sample_run, **changes)
    with pytest.raises(UserError, match=message):
        analysis.fit([sample_study, tables])
    assert len(select_from([sample_study, tables], where=["size != long"]).runs) == 4


def test_fairness_is_checked_across_sources_whatever_one_of_them_allows(parts):
    for run in parts[0].glob("runs/*"):
        fingerprints = json.loads((run / "result.json").read_text())["fingerprints"]
        change_run(run, fingerprints=fingerprints | {"corpus": "other"})
    change_study(parts[0], allow_mismatch=["corpus"])
    with pytest.raises(UserError, match="differ in corpus"):
        analysis.fit(parts)
    assert says(analysis.fit(parts, allow_mismatch="corpus"), "differ in corpus")


def test_tables_with_other_headers_and_spellings_merge(tmp_path):
    first = saved(LADDER[LADDER.seed < 2], tmp_path / "a.csv")
    later = LADDER[LADDER.seed > 0].rename(columns={"loss": "Val Loss"})
    second = saved(later.assign(variant=later.variant.str.upper(), state="done"), tmp_path / "b.csv")
    whole = analysis.fit(CASES / "blown_up_clean.csv")
    pd.testing.assert_frame_equal(analysis.fit([first, second]).multipliers, whole.multipliers)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (LADDER.rename(columns={"loss": "bpb"}), "in bits per byte"),
        (LADDER.drop(columns="size"), "has a column for size"),
        (LADDER.assign(loss=LADDER.loss + 0.01), "disagree about one run: row 2 of"),
    ],
    ids=["unit", "columns", "losses"],
)
def test_tables_that_cannot_be_read_as_one_are_refused(tmp_path, other, message):
    with pytest.raises(UserError, match=message):
        analysis.fit([CASES / "blown_up_clean.csv", saved(other, tmp_path / "b.csv")])
