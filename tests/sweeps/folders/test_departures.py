import json
import shutil

import pandas as pd
import pytest

import analysis
from attnres_jax.records.outcomes import read_outcomes
from attnres_jax.records.run import Outcome, Result
from sweeps.folders.changes import describe_change_of_python
from sweeps.folders.departures import runs_awaiting_tuning, warn_of_departures, warn_of_new_choices
from sweeps.folders.study_state import StudyState
from sweeps.folders.tidying import put_in_order
from sweeps.launchers.slurm import Slurm
from sweeps.planning.layering import read_document
from sweeps.planning.runs import load_run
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
        warn_of_departures(later)
        return capsys.readouterr().err

    return play


def listed(warning):
    return [line.strip() for line in warning.splitlines() if line.startswith("  ")]


def test_fewer_seeds(warning_after):
    warning = warning_after(["sizes=[short]", "seeds=[0, 1, 2]"], ["sizes=[short]"])
    assert warning.startswith("warning: 4 finished runs leave results.csv and the report")
    assert listed(warning) == ["short prenorm: seeds 1, 2", "short block: seeds 1, 2"]
    assert "sweep again with seeds 1, 2 back in the study" in warning


def test_fewer_sizes_and_variants_with_their_trials(warning_after):
    warning = warning_after([TUNING], [TUNING, "sizes=[short, medium]", "variants=[prenorm]"])
    assert listed(warning) == [
        f"{cell}: seed 0" for cell in ("short block", "medium block", "long prenorm", "long block")
    ]
    assert "16 finished trial(s) leave tuning.csv" in warning
    assert "with size long and variant block back in the study" in warning


def test_a_changed_setting(warning_after):
    warning = warning_after([], ["variants.block.optimizer.b1=0.8"])
    assert listed(warning) == ["short block: seed 0", "medium block: seed 0", "long block: seed 0"]
    assert "with the earlier settings and data back" in warning


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([], []),
        ([], ["seeds=[0, 1]", "variants=[prenorm, block, full]"]),
        (["variants.ours.residual.scheme=block"], []),
        ([TUNING], [TUNING, "variants=[prenorm, block, full]"]),
    ],
    ids=["the same", "more", "a run that stays under another name", "rates that are open again"],
)
def test_nothing_is_said_if_no_run_leaves(warning_after, first, second):
    assert warning_after(first, second) == ""


def test_runs_that_have_not_finished_are_not_named(sample_study, sample_run, capsys):
    (sample_run / "result.json").unlink()
    shutil.rmtree(next(sample_study.glob("runs/medium-block-*")))
    state = StudyState(study("variants=[prenorm]"), sample_study)
    state.update(read_outcomes(sample_study))
    warn_of_departures(state)
    assert listed(capsys.readouterr().err) == ["short block: seed 0"]


def test_a_slurm_dry_run_warns_too(sample_study, capsys):
    Slurm(dry_run=True).launch(STUDY, sample_study, ["sizes=[short, medium]"])
    assert listed(capsys.readouterr().err) == ["long prenorm: seed 0", "long block: seed 0"]


def test_a_sweep_warns_before_it_starts_and_its_advice_brings_the_runs_back(sample_study, capsys, monkeypatch):
    monkeypatch.setattr("analysis.Analysis.save", lambda self, folder: folder)  # Drawing takes seconds.
    before = pd.read_csv(sample_study / "results.csv").folder.tolist()
    sweep(study("variants=[prenorm]"), sample_study)
    said = capsys.readouterr().err
    assert said.index("with variant block back in the study") < said.index("3 of 3 runs are already done")
    assert pd.read_csv(sample_study / "results.csv").folder.tolist() == before[::2]

    sweep(study(), sample_study)
    said = capsys.readouterr().err
    assert "6 of 6 runs are already done" in said and "leave" not in said
    assert pd.read_csv(sample_study / "results.csv").folder.tolist() == before


def start_of_a_sweep(folder, *assignments):
    """Does all that a sweep does before it trains."""
    state = StudyState(study(*assignments), folder)
    state.claim()
    state.update(read_outcomes(folder))
    put_in_order(state)
    state.write_manifest()


def test_it_says_what_changed_and_how_many_runs_that_retrains(sample_study, capsys):
    start_of_a_sweep(sample_study, "variants.block.optimizer.b1=0.8", "sizes.long.train.steps=80")
    said = capsys.readouterr().err
    assert "This sweep trains 4 of them anew" in said
    changes = [line for line in said.splitlines() if line.startswith("- ")]
    assert changes == ["- optimizer.b1 was the default, is now 0.8 (3)", "- train.steps was 90, is now 80 (2)"]


def test_the_earlier_results_still_fit_while_another_corpus_retrains_all(sample_study, capsys):
    before = analysis.fit(sample_study).to_dict()["multipliers"]
    for _ in range(2):
        start_of_a_sweep(sample_study, "data.corpus=stdlib")
    said = capsys.readouterr().err
    assert said.count("This sweep trains 6 of them anew") == 1
    assert "- the corpus's training split has changed (6)" in said
    assert [path.name for path in (sample_study / "earlier").iterdir()] == ["1"]

    assert analysis.fit(sample_study / "earlier/1").to_dict()["multipliers"] == before
    meanwhile = analysis.fit(sample_study).to_dict()
    assert meanwhile["multipliers"] == before
    assert any("earlier" in warning for warning in meanwhile["warnings"])


def test_a_study_that_only_grows_keeps_no_earlier_tables(sample_study):
    start_of_a_sweep(sample_study, "seeds=[0, 1]")
    assert not (sample_study / "earlier").exists()


def test_another_python_is_named_as_the_cause_of_another_built_in_corpus(sample_run):
    stored = read_json(sample_run / "result.json")
    stored["config"]["data"]["corpus"] = "stdlib"
    stored["versions"]["python"] = "3.12.0rc1"
    (sample_run / "result.json").write_text(json.dumps(stored))
    (cause,) = describe_change_of_python(Result.read(sample_run), load_run(read_document("tiny", ["runs"]), []))
    assert "Python was 3.12.0rc1, is now 3." in cause


def finish_everything(state, outcomes, best_rate):
    """Plays a sweep, in which the loss grows with the distance from `best_rate`."""
    for _ in range(4):
        state.update(outcomes)
        for run in state.tuning.trials + state.settled_runs():
            outcomes[run.folder_name] = Outcome(status="finished", val_loss=abs(run.config.optimizer.lr - best_rate))
    state.update(outcomes)


@pytest.mark.parametrize(
    ("best_rate", "replaced"), [(0.08, ["short prenorm: seed 0", "short block: seed 0"]), (0.04, [])]
)
def test_runs_that_further_trials_replace_are_named_afterwards(best_rate, replaced, tmp_path, capsys):
    outcomes = {}
    earlier = StudyState(study(TUNING, "sizes=[short]"), tmp_path)
    finish_everything(earlier, outcomes, best_rate)
    earlier.write_manifest()

    later = StudyState(study(TUNING, "sizes=[short]", "tuning.max_extensions=1"), tmp_path)
    later.update(outcomes)
    awaiting = runs_awaiting_tuning(later)
    assert len(awaiting) == 2
    finish_everything(later, outcomes, best_rate)
    capsys.readouterr()
    warn_of_new_choices(awaiting, later)
    assert listed(capsys.readouterr().err) == replaced


def test_a_choice_that_is_no_longer_valid_is_not_said_to_return_to_its_default(sample_study, capsys):
    manifest = read_json(sample_study / "study.json")
    for run in manifest["runs"]:
        run["settings"] = {"optimizer.b1": 2.25}
    (sample_study / "study.json").write_text(json.dumps(manifest))
    start_of_a_sweep(sample_study, TUNING, "optimizer.b1=0.8", "optimizer.b2=0.9")
    changes = [line for line in capsys.readouterr().err.splitlines() if line.startswith("- ")]
    assert changes == ["- optimizer.b2 was the default, is now 0.9 (6)"]
