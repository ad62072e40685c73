import shutil

import pandas as pd
import pytest

from attnres_jax.records.run import Outcome
from attnres_jax.records.study import read_outcomes
from sweeps.launchers.slurm import Slurm
from sweeps.planning.layering import read_document
from sweeps.planning.study import load_study
from sweeps.running.departures import warn_of_departures
from sweeps.running.ledger import Ledger
from sweeps.running.sweep import sweep
from tests.support.helpers import SAMPLES

STUDY = str(SAMPLES / "study.yaml")
TUNING = "tuning={protocol: equal, lrs: [0.01, 0.02, 0.04], max_extensions: 0}"


def study(*assignments):
    return load_study(read_document(STUDY, ["studies"]), assignments)


@pytest.fixture
def warning_after(tmp_path, capsys):
    """Plays a sweep in which every run finishes, and returns what a second one with other settings is told."""

    def play(first, second):
        earlier = Ledger(study(*first), tmp_path)
        outcomes = {}
        for _ in ("trials", "reported runs"):
            earlier.update(outcomes)
            for run in earlier.tuning.trials + earlier.settled_runs():
                outcomes[run.folder_name] = Outcome(status="finished", val_loss=abs(run.config.optimizer.lr - 0.02))
        earlier.write_manifest()
        later = Ledger(study(*second), tmp_path)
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
    assert "12 finished LR trial(s) leave tuning.csv" in warning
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
    ledger = Ledger(study("variants=[prenorm]"), sample_study)
    ledger.update(read_outcomes(sample_study))
    warn_of_departures(ledger)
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
