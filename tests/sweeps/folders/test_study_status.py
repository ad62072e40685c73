import json
import shutil
import time

import pytest
from typer.testing import CliRunner

from attnres_jax.base.errors import UserError
from attnres_jax.records import leases
from attnres_jax.records.heartbeat import Heartbeat
from sweeps.cli import app
from sweeps.folders import run_files, study_status
from sweeps.folders.study_status import read_progress
from tests.analysis.sources.support import change_study
from tests.support.helpers import read_json


def status(*arguments):
    return CliRunner().invoke(app, ["status", *map(str, arguments)], catch_exceptions=False).stdout


def test_each_state_is_told_apart_and_nothing_is_written(planned_run, sample_study):
    stored = read_json(sample_study / "study.json")["runs"]
    pending, queued, running, interrupted, _, failed = (sample_study / "runs" / run["folder"] for run in stored)
    shutil.rmtree(pending)
    (queued / "metrics.jsonl").unlink()
    for folder in (queued, running, interrupted):
        (folder / "result.json").unlink()
    run_files.write_failure(planned_run, failed, "out of luck")

    with leases.hold(running):
        before = {path: path.stat().st_mtime_ns for path in sample_study.rglob("*")}
        runs = json.loads(status(sample_study, "--json"))["runs"]
        text = status(sample_study)
        assert {path: path.stat().st_mtime_ns for path in sample_study.rglob("*")} == before
    assert [(run["status"], run["step"]) for run in runs] == [
        ("pending", 0),
        ("pending", 0),
        ("running", 30),
        ("interrupted", 30),
        ("finished", 90),
        ("failed", 90),
    ]
    facts = {"kind": "run", "size": "long", "variant": "block", "seed": 0, "lr": 0.03, "steps": 90}
    ending = {"status": "failed", "step": 90, "val_loss": None, "error": "out of luck", "seconds_since_step": None}
    assert runs[-1] == {
        **facts,
        "flops": stored[-1]["flops"],
        **ending,
        "settings": {},
        "loss": None,
        "seconds_left": None,
    }
    share = sum(run["flops"] for run in stored[2:]) / sum(run["flops"] for run in stored)
    assert f"2 pending, 1 running, 1 interrupted, 1 finished, 1 failed; {share:.0%} of the FLOPs." in text


def test_tuned_values_tell_runs_apart_and_a_running_one_has_its_loss_and_time_left(sample_study, sample_run):
    stored = read_json(sample_study / "study.json")["runs"]
    change_study(sample_study, runs=[run | {"settings": {"optimizer.weight_decay": 0.0125}} for run in stored])
    result = read_json(sample_run / "result.json")
    (sample_run / "result.json").unlink()
    per_step = result["tokens"] // result["steps"]
    lines = [
        {"format": 1, "step": step, "tokens": step * per_step, "loss": 2.5, "tokens_per_second": per_step / 2}
        for step in (1, 30)
    ]
    (sample_run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    with leases.hold(sample_run):
        (row,) = [line for line in status(sample_study).splitlines() if "30/90" in line]
    assert "0.0125" in row and "0:02:00" in row and "2.5000 in training" in row


def test_a_single_run_and_a_folder_of_neither_kind(sample_run, tmp_path):
    (run,) = read_progress(sample_run).runs
    assert run.val_loss == read_json(sample_run / "result.json")["val_loss"]
    with pytest.raises(UserError, match="not the folder of a study or a run"):
        read_progress(tmp_path)


def test_a_hung_run_shows_the_time_since_its_last_step(sample_run):
    (sample_run / "result.json").unlink()
    (sample_run / "metrics.jsonl").unlink()
    Heartbeat(step=41, time=time.time() - 2 * 3600).write(sample_run)
    with leases.hold(sample_run):
        (run,) = read_progress(sample_run).runs
        text = status(sample_run)
    assert (run.status, run.step) == ("running", 41)
    assert run.seconds_since_step == pytest.approx(2 * 3600, abs=60)
    assert "2:00:" in text and " ago" in text


def test_damaged_files_are_named_and_the_other_runs_are_shown(sample_study, sample_run, capsys):
    result = read_json(sample_run / "result.json")
    del result["status"]
    (sample_run / "result.json").write_text(json.dumps(result))
    (metrics,) = sample_study.glob("runs/short-prenorm-*/metrics.jsonl")
    metrics.write_text(metrics.read_text() + "17\n")

    assert [run.status for run in read_progress(sample_study).runs] == ["finished"] * 5 + ["interrupted"]
    said = capsys.readouterr().err
    assert f"{sample_run / 'result.json'} is damaged (status" in said
    assert str(metrics) in said


def test_without_its_manifest_a_study_shows_the_runs_in_its_folder(sample_study, sample_run, capsys):
    (sample_study / "study.json").write_text("{")
    (sample_run / "run.json").unlink()
    assert [run.status for run in read_progress(sample_study).runs] == ["finished"] * 6
    assert f"{sample_study / 'study.json'} is damaged" in capsys.readouterr().err


def test_weights_that_take_too_long_to_check_are_counted_unless_all_are_asked_for(
    sample_study, sample_run, monkeypatch
):
    monkeypatch.setattr(study_status, "_SECONDS_TO_VERIFY", -1)
    (sample_run / "checkpoints/90/weights/manifest.ocdbt").write_bytes(b"")
    assert json.loads(status(sample_study, "--json"))["unverified"] == 2  # The sample keeps the weights of two.
    verified = json.loads(status(sample_study, "--json", "--verify"))
    assert "unverified" not in verified
    assert ["damage" in run for run in verified["runs"]] == [False] * 5 + [True]
