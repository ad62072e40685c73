"""Two real processes on loopback, as two hosts."""

import os
import shutil
import signal
import time

import pandas as pd
import pytest

from attnres_jax.records import leases
from attnres_jax.records.metrics import read_metrics
from attnres_jax.records.run import last_checkpoint
from tests.support.helpers import MICRO, free_port, read_json, start, sweep_here, wait_for, write_yaml

pytestmark = pytest.mark.slow
RUN = {"variant": "block", "train": {"steps": 120}, "checkpoint": {"every": 30}, "optimizer": {"lr": 0.003}}


def start_group(*arguments):
    group = {"ATTNRES_COORDINATOR": f"127.0.0.1:{free_port()}", "ATTNRES_PROCESSES": "2", "GLOO_SOCKET_IFNAME": "lo"}
    environments = [{**os.environ, **group, "ATTNRES_PROCESS_ID": rank} for rank in "01"]
    return [start(*arguments, "--set", "mesh.fsdp=2", env=env, start_new_session=True) for env in environments]


def finish(group, expect):
    outputs = [host.communicate(timeout=400) for host in group]
    assert [host.returncode for host in group] == [expect] * 2, outputs
    return outputs


def sweep_undisturbed(folder):
    base = {key: value for key, value in RUN.items() if key != "variant"}
    path = write_yaml(
        folder / "study.yaml", {"base": MICRO}, {"base": base, "sizes": ["a"], "variants": ["prenorm", "block"]}
    )
    sweep_here(path, folder / "undisturbed")


@pytest.fixture
def study(shared_folder):
    return shared_folder("hosts", sweep_undisturbed) / "study.yaml"


def test_a_host_killed_during_a_save_loses_nothing_and_one_host_finishes(study, tmp_path):
    group = start_group("sweep", study, "--out", tmp_path)

    def second_run_is_saving_again():
        return any(
            last_checkpoint(run) and list(run.glob("checkpoints/*tmp*")) for run in tmp_path.glob("runs/*block*")
        )

    wait_for(second_run_is_saving_again, group[0])
    os.killpg(group[1].pid, signal.SIGKILL)
    group[1].communicate()
    # A scheduler ends the rest of a job that has lost a host.
    os.killpg(group[0].pid, signal.SIGKILL)
    group[0].communicate()

    sweep_here(study, tmp_path)
    found, expected = (pd.read_csv(folder / "results.csv") for folder in (tmp_path, study.parent / "undisturbed"))
    assert found.folder.tolist() == expected.folder.tolist()
    assert found.loss.tolist() == pytest.approx(expected.loss.tolist(), abs=1e-4)
    first, second = (read_json(tmp_path / "runs" / name / "result.json") for name in found.folder)
    assert (first["hosts"], first["mesh"]["fsdp"], second["hosts"]) == (2, 2, 1)
    assert second["resumed_from_step"] >= 30


def test_sigterm_to_one_host_saves_on_both_and_the_group_resumes(study, tmp_path):
    arguments = ["sweep", study, "--out", tmp_path, "--set", "checkpoint.every=1000", "--set", "variants=[block]"]
    group = start_group(*arguments)
    wait_for(lambda: any(read_metrics(run) for run in tmp_path.glob("runs/*")), group[0])
    group[1].terminate()
    finish(group, expect=143)
    (run,) = tmp_path.glob("runs/*")
    saved = last_checkpoint(run)
    (leader, _), (follower, _) = finish(start_group(*arguments), expect=0)
    assert "Loss in nats" in leader and "Loss in nats" not in follower
    result, expected = (
        read_json(run / "result.json"),
        read_json(study.parent / "undisturbed/runs" / run.name / "result.json"),
    )
    assert 0 < result["resumed_from_step"] == saved < 120
    assert result["val_loss"] == pytest.approx(expected["val_loss"], abs=1e-4)


def test_a_group_starts_jax_for_no_run_that_another_worker_has(study, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if 'sweeps.worker' in sys.orig_argv and os.environ['ATTNRES_COORDINATOR']:\n"
        "    open(os.path.dirname(__file__) + '/starts', 'a').write(os.environ['ATTNRES_PROCESS_ID'])\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    out = shutil.copytree(study.parent / "undisturbed", tmp_path / "out")
    free, taken = sorted(out.glob("runs/*"))
    shutil.rmtree(free)
    result = (taken / "result.json").rename(tmp_path / "result.json")
    with leases.hold(taken):
        group = start_group("sweep", study, "--out", out)
        wait_for(lambda: (free / "result.json").exists() and len((tmp_path / "starts").read_text()) == 6, group[0])
        time.sleep(10)
        result.rename(taken / "result.json")
    finish(group, expect=0)
    # One survey, one run, and one for all the waiting.
    assert sorted((tmp_path / "starts").read_text()) == list("000111")


def test_every_host_hears_the_leaders_refusal(tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "notes").write_text("mine")
    outputs = finish(start_group("train", write_yaml(tmp_path / "run.yaml", MICRO), "--out", out), expect=2)
    assert all("holds something else" in stderr for _, stderr in outputs)


def test_a_host_that_does_not_lead_records_its_own_error(tmp_path):
    """On a TPU the coordinator need not be the leader, and its exit aborts the leader before that can write."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "from attnres_jax.data import batches\n"
        "if os.environ['ATTNRES_PROCESS_ID'] == '1':\n"
        "    batches.load = lambda *_: 1 / 0\n"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        group = start_group("train", write_yaml(tmp_path / "run.yaml", MICRO), "--out", tmp_path / "out")
    group[1].communicate(timeout=400)
    os.killpg(group[0].pid, signal.SIGKILL)
    group[0].communicate()
    assert "ZeroDivisionError" in read_json(tmp_path / "out/result.json")["error"]
