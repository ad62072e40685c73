"""Real sweeps with several jobs, and what can go wrong around them."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from attnres_jax.records.metrics import read_metrics
from attnres_jax.records.run import Result, last_checkpoint
from sweeps.folders.study_status import read_progress
from sweeps.placement.plan import make_plan
from sweeps.planning.layering import read_document
from sweeps.planning.study import load_study
from sweeps.process.stop_request import StoppedError, StopRequest
from sweeps.running import driver, jobs, watchdog
from sweeps.running.sweep import sweep
from tests.support.helpers import ATTNRES, MICRO, SAMPLES, attnres, read_json, wait_for, write_yaml

pytestmark = pytest.mark.slow


def study_file(tmp_path, **settings):
    usual = {"base": MICRO, "variants": ["prenorm"], "sizes": settings.pop("sizes", ["a"]), "report": "ablation"}
    return write_yaml(tmp_path / "study.yaml", usual, {"base": {"data": {"corpus": str(SAMPLES / "store")}}}, settings)


def test_mixed_sizes_on_eight_devices_follow_their_plan(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "8")
    lengths = {"short": (2, 80), "medium": (2, 82), "long": (4, 100)}
    sizes = {name: {"train": {"batch": batch, "steps": steps}} for name, (batch, steps) in lengths.items()}
    document = read_document(str(study_file(tmp_path, sizes=sizes, jobs="auto")), ["studies"])
    slots = make_plan(document, devices=8).schedule.slots
    assert len({slot.devices for slot in slots}) > 1

    starts = []
    start = driver.Driver._start

    def start_and_note(self, task, block):
        starts.append((task.run.config.size_name, block.start, len(block)))
        start(self, task, block)

    monkeypatch.setattr(driver.Driver, "_start", start_and_note)
    assert not sweep(load_study(document, []), tmp_path / "out").unfinished
    assert starts == [(slot.size, slot.first_device, slot.devices) for slot in slots]
    results = [read_json(path) for path in tmp_path.glob("out/runs/*/result.json")]
    assert {one["size"]: one["mesh"] for one in results} == {slot.size: slot.mesh for slot in slots}


def test_a_run_that_runs_out_of_memory_fails_alone_and_says_what_to_change(tmp_path):
    variants = {"prenorm": {}, "huge": {"residual.scheme": "prenorm", "model.mlp_width": 2**42}}
    study = study_file(tmp_path, variants=variants)
    done = attnres("sweep", study, "--out", tmp_path / "out", "--jobs=auto", expect=1)
    runs = json.loads(attnres("status", tmp_path / "out", "--json").stdout)["runs"]
    assert [run["status"] for run in runs] == ["finished", "failed"]
    assert "it ran out of memory. Set train.accumulate" in done.stderr


def test_a_sweep_outlives_its_terminal(tmp_path):
    study = study_file(tmp_path, base={"train": {"steps": 300}}, seeds=[0, 1])
    terminal, sweeps_end = os.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], sweeps_end)
    process = subprocess.Popen([*ATTNRES, "sweep", study, "--out", tmp_path / "out"], start_new_session=True, **streams)
    os.close(sweeps_end)
    wait_for(lambda: any(read_metrics(run) for run in tmp_path.glob("out/runs/*")), process)
    os.close(terminal)
    os.killpg(process.pid, signal.SIGHUP)
    assert process.wait(240) == 0 and (tmp_path / "out/report/index.html").exists()


def test_a_stop_ends_a_worker_that_hangs_and_says_that_it_did_not_save(tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "SECONDS_AFTER_STOP", 1.0)
    monkeypatch.setattr(watchdog, "_GAPS_OF_SILENCE", 0)
    study = load_study(read_document(str(study_file(tmp_path, base={"train": {"steps": 10**6}})), ["studies"]), [])
    stop = StopRequest()

    wait = jobs.Jobs.wait

    def freeze_after_a_step(self, is_stopping=False):
        wait(self, is_stopping)
        (attempt,) = self.attempts.values()
        if attempt.step and not stop():
            psutil.Process(self._workers[attempt.span].process.pid).suspend()
            (run,) = read_progress(tmp_path / "out").runs
            assert run.status == "running" and run.seconds_since_step >= 0
            stop.request()

    monkeypatch.setattr(jobs.Jobs, "wait", freeze_after_a_step)
    with pytest.raises(StoppedError, match="did not save: it took no step"):
        sweep(study, tmp_path / "out", stop)


def test_a_worker_that_is_frozen_in_mid_run_is_ended_and_another_finishes_its_run(tmp_path, monkeypatch, capsys):
    path = study_file(tmp_path, base={"train": {"steps": 1000}, "checkpoint": {"every": 100}})
    study = load_study(read_document(str(path), ["studies"]), [])
    wait = jobs.Jobs.wait
    frozen = []

    def freeze_after_a_checkpoint(self, is_stopping=False):
        wait(self, is_stopping)
        for attempt in self.attempts.values():
            if not frozen and attempt.step and last_checkpoint(attempt.folder):
                frozen.append(psutil.Process(self._workers[attempt.span].process.pid))
                frozen[0].suspend()
                # Only this worker's watchdog is in a hurry, so that a busy machine cannot end the next one.
                hurried = type("Hurried", (watchdog.Watchdog,), {"seconds": 1.0})
                attempt.watchdog.__class__ = hurried

    with monkeypatch.context() as patch:
        patch.setattr(jobs.Jobs, "wait", freeze_after_a_checkpoint)
        assert not sweep(study, tmp_path / "out").unfinished
    assert not frozen[0].is_running()
    assert "it took no step and wrote nothing for 1 s, and was ended. It will resume from" in capsys.readouterr().err
    sweep(study, tmp_path / "undisturbed")
    resumed, undisturbed = (Result.read(*tmp_path.glob(f"{out}/runs/*")) for out in ("out", "undisturbed"))
    assert 100 <= resumed.resumed_from_step < 1000 and resumed.val_loss == undisturbed.val_loss


def test_a_full_disk_gives_one_message_and_the_sweep_resumes_once_there_is_room(tmp_path):
    study = study_file(tmp_path, sizes={"a": {"model": {"width": 64}}}, seeds=[0, 1], jobs="auto")
    (disk := tmp_path / "disk").mkdir()
    script = """
        mount -t tmpfs -o size=200k none "$0" || exit 99
        "$@" 2> "$0/../full"; echo $? >> "$0/../full"
        mount -o remount,size=50m "$0" && "$@"
    """
    command = ["unshare", "--map-root-user", "--mount", "bash", "-c", script, disk]
    done = subprocess.run([*command, *ATTNRES, "sweep", study, "--out", disk / "out"], capture_output=True, text=True)
    if not (tmp_path / "full").exists():
        pytest.skip("needs to mount a small disk of its own")
    *_, message, status = lines = (tmp_path / "full").read_text().splitlines()
    assert "is full" in message and status == "1" and len(lines) < 10, lines
    assert not any("Traceback" in line or "failed" in line for line in lines), lines
    assert done.returncode == 0, done.stderr
