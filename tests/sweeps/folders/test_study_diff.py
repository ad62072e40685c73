import json
import shutil

import pandas as pd
import pytest

import analysis
from attnres_jax.base.errors import UserError
from attnres_jax.records.run import Outcome
from attnres_jax.records.study import read_outcomes
from sweeps.folders.study_claim import put_in_order
from sweeps.folders.study_diff import keep_earlier_results
from sweeps.folders.study_state import StudyState
from sweeps.launchers.slurm import Slurm
from sweeps.planning.layering import read_document
from sweeps.planning.study import load_study
from sweeps.running.sweep import sweep
from tests.support.helpers import SAMPLES, read_json

STUDY = str(SAMPLES / "study.yaml")
TUNING = "tuning={protocol: equal, lrs: [0.01, 0.02, 0.04], max_extensions: 0}"


def study(*assignments):
    # The queries' rate is stated, at its default, so that `TUNING` tunes the learning rate alone.
    return load_study(read_document(STUDY, ["studies"]), ["optimizer.queries.lr_scale=1", *assignments])


@pytest.fixture
def warning_after(tmp_path, capsys):
    """Plays a sweep in which every run finishes, and returns what a second one with other settings is told."""

    def play(first, second):
        earlier = StudyState(study(*first), tmp_path)
        outcomes = {}
        for _ in ("trials", "further seeds", "reported runs"):
            earlier.update(outcomes)
            for run in earlier.tuning.trials + earlier.settled_runs():
                outcomes[run.folder_name] = Outcome(status="finished", val_loss=abs(run.config.optimizer.lr - 0.02))
        earlier.write_manifest()
        later = StudyState(study(*second), tmp_path)
        later.update(outcomes)
        keep_earlier_results(later, dry_run=True)
        return capsys.readouterr().err

    return play


def listed(warning):
    return [line.strip() for line in warning.splitlines() if line.startswith("  ")]


def test_fewer_seeds(warning_after):
    warning = warning_after(["sizes=[short]", "seeds=[0, 1, 2]"], ["sizes=[short]"])
    assert warning.startswith("warning: 4 finished runs leave results.csv and the report")
    assert listed(warning) == ["short prenorm: seeds 1, 2", "short block: seeds 1, 2"]
    assert "no longer has its size, variant or seed (4)" in warning


def test_fewer_sizes_and_variants(warning_after):
    warning = warning_after([TUNING], [TUNING, "sizes=[short, medium]", "variants=[prenorm]"])
    assert listed(warning) == [
        f"{cell}: seed 0" for cell in ("short block", "medium block", "long prenorm", "long block")
    ]


def test_a_changed_setting(warning_after):
    warning = warning_after([], ["variants.block.optimizer.b1=0.8"])
    assert listed(warning) == ["short block: seed 0", "medium block: seed 0", "long block: seed 0"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([], []),
        ([], ["seeds=[0, 1]", "variants=[prenorm, block, full]"]),
        (["variants.ours.residual.scheme=block"], []),
    ],
    ids=["the same", "more", "a run that stays under another name"],
)
def test_nothing_is_said_if_no_run_leaves(warning_after, first, second):
    assert warning_after(first, second) == ""


def test_runs_that_have_not_finished_are_not_named(sample_study, sample_run, capsys):
    (sample_run / "result.json").unlink()
    shutil.rmtree(next(sample_study.glob("runs/medium-block-*")))
    state = StudyState(study("variants=[prenorm]"), sample_study)
    state.update(read_outcomes(sample_study))
    keep_earlier_results(state, dry_run=True)
    assert listed(capsys.readouterr().err) == ["short block: seed 0"]


def test_a_slurm_dry_run_warns_too(sample_study, capsys):
    Slurm(dry_run=True).launch(STUDY, sample_study, ["sizes=[short, medium]"])
    assert listed(capsys.readouterr().err) == ["long prenorm: seed 0", "long block: seed 0"]
    assert not (sample_study / "earlier").exists()


def test_a_sweep_warns_before_it_starts_and_its_advice_brings_the_runs_back(sample_study, capsys, monkeypatch):
    monkeypatch.setattr("analysis.Analysis.save", lambda self, folder: folder)  # Drawing takes seconds.
    before = pd.read_csv(sample_study / "results.csv").folder.tolist()
    sweep(study("variants=[prenorm]"), sample_study)
    said = capsys.readouterr().err
    assert said.index("undo the change") < said.index("3 of 3 runs are already done")
    assert pd.read_csv(sample_study / "results.csv").folder.tolist() == before[::2]

    sweep(study(), sample_study)
    said = capsys.readouterr().err
    assert "6 of 6 runs are already done" in said and "leave" not in said
    assert pd.read_csv(sample_study / "results.csv").folder.tolist() == before


def start_of_a_sweep(folder, *assignments):
    """Does all that a sweep does before it trains."""
    state = StudyState(study(*assignments), folder)
    state.prepare_folder()
    state.update(read_outcomes(folder))
    put_in_order(state)
    state.write_manifest()


def test_it_says_what_changed_and_in_how_many_runs(sample_study, capsys):
    start_of_a_sweep(sample_study, "variants.block.optimizer.b1=0.8", "sizes.long.train.steps=80")
    said = capsys.readouterr().err
    changes = [line for line in said.splitlines() if line.startswith("- ")]
    assert changes == ["- optimizer.b1 was the default, is now 0.8 (3)", "- train.steps was 90, is now 80 (2)"]


def test_the_earlier_results_still_fit_while_another_corpus_retrains_all(sample_study, capsys):
    before = analysis.fit(sample_study).to_dict()["multipliers"]
    for _ in range(2):
        start_of_a_sweep(sample_study, "data.corpus=stdlib")
    said = capsys.readouterr().err
    assert said.count("6 finished runs leave") == 1
    assert "- the corpus's training split has changed (6)" in said
    assert [path.name for path in (sample_study / "earlier").iterdir()] == ["1"]

    assert analysis.fit(sample_study / "earlier/1").to_dict()["multipliers"] == before
    with pytest.raises(UserError, match="earlier/1` fits its earlier results"):
        analysis.fit(sample_study)


def test_a_study_that_only_grows_keeps_no_earlier_tables(sample_study):
    start_of_a_sweep(sample_study, "seeds=[0, 1]")
    assert not (sample_study / "earlier").exists()


def test_another_python_is_named_as_the_cause_of_another_built_in_corpus(sample_study, sample_run, capsys):
    stored = read_json(sample_run / "result.json")
    stored["config"]["data"]["corpus"] = "stdlib"
    stored["versions"]["python"] = "3.12.0rc1"
    (sample_run / "result.json").write_text(json.dumps(stored))
    start_of_a_sweep(sample_study, "data.corpus=stdlib")
    assert "Python was 3.12.0rc1, is now 3." in capsys.readouterr().err


def test_runs_that_wait_for_tuning_are_kept_too_and_their_rate_is_not_said_to_change(sample_study, capsys):
    before = pd.read_csv(sample_study / "results.csv").loss.tolist()
    start_of_a_sweep(sample_study, TUNING)
    changes = [line for line in capsys.readouterr().err.splitlines() if line.startswith("- ")]
    assert changes == ["- tuning has trials to add; the run returns if they choose as before (6)"]
    assert pd.read_csv(sample_study / "earlier/1/results.csv").loss.tolist() == before


def test_two_sweeps_of_a_changed_study_keep_one_snapshot_and_each_change_its_own(sample_study):
    state = StudyState(study("variants=[prenorm]"), sample_study)
    state.update(read_outcomes(sample_study))
    keep_earlier_results(state)
    start_of_a_sweep(sample_study, "variants=[prenorm]")
    start_of_a_sweep(sample_study, "variants=[prenorm]", "sizes=[short]")
    assert [len(pd.read_csv(path)) for path in sorted(sample_study.glob("earlier/*/results.csv"))] == [6, 3]
