"""`attnres train` as a real process, with real signals."""

import os
import pty
import resource
import shutil
import signal
import subprocess

import jax
import numpy as np
import pytest

from attnres_jax.data.corpus import open_corpus
from attnres_jax.parallel.mesh import make_mesh
from attnres_jax.records.metrics import read_metrics
from attnres_jax.records.run import last_checkpoint
from attnres_jax.training.checkpoints import load_weights
from attnres_jax.training.program import Program
from tests.support import oracle
from tests.support.helpers import ATTNRES, MICRO, attnres, make_config, read_json, start, wait_for, write_yaml

RUN = {"variant": "block", "train": {"steps": 600}, "checkpoint": {"every": 100}, "data": {"eval_tokens": 16 * 21}}


def train_undisturbed(folder):
    done = attnres("train", write_yaml(folder / "run.yaml", MICRO, RUN), "--out", folder / "out")
    assert "tokens/s" in done.stderr and "left" in done.stderr and "\x1b" not in done.stderr


@pytest.fixture
def run_file(tmp_path_factory):
    return write_yaml(tmp_path_factory.mktemp("run") / "run.yaml", MICRO, RUN)


@pytest.fixture
def undisturbed(shared_folder):
    return shared_folder("undisturbed-run", train_undisturbed) / "out"


def curve(folder):
    return {line.step: line.loss for line in read_metrics(folder) if line.loss is not None}


def assert_resumes_exactly(run_file, folder, undisturbed):
    saved = last_checkpoint(folder) or 0
    attnres("train", run_file, "--out", folder)
    result = read_json(folder / "result.json")
    assert result["resumed_from_step"] == saved < 600
    assert result["val_loss"] == read_json(undisturbed / "result.json")["val_loss"]
    steps = [line.step for line in read_metrics(folder) if line.loss is not None]
    assert steps == sorted(set(steps))
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["600"]
    return saved


def test_the_recorded_loss_is_the_oracles_on_the_final_checkpoint(undisturbed):
    result, config = (read_json(undisturbed / "result.json"), make_config({"model.mlp_width": None}, MICRO, RUN))
    program = Program(config, 257, make_mesh({}, jax.devices()[:1]))
    weights = jax.tree.map(np.float64, load_weights(undisturbed, program.abstract_state.weights))
    tokens = open_corpus("stdlib").tokens("validation")
    starts = [16 * (i * ((len(tokens) - 1) // 16) // 21) for i in range(21)]  # Not a multiple of the batch.
    windows = np.array([tokens[at : at + 17] for at in starts], int)
    config = config.model_copy(update={"residual": {"sublayers_per_block": 2}})
    assert result["val_loss"] == pytest.approx(oracle.loss(weights, windows, config), abs=1e-5)
    assert result["val_loss"] < 3.2
    assert (result["format"], result["tokens"], result["resumed_from_step"]) == (1, 600 * 8 * 16, 0)
    assert result["seconds"] == pytest.approx(result["clock"]["steady"] * 600 / 599)


@pytest.mark.slow
def test_kill_9_during_a_save_loses_nothing_but_steps(run_file, undisturbed, tmp_path):
    process = start("train", run_file, "--out", tmp_path)

    def is_saving_again():
        return last_checkpoint(tmp_path) and list(tmp_path.glob("checkpoints/*tmp*"))

    wait_for(is_saving_again, process)
    process.kill()
    process.communicate()
    with (tmp_path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"format": 1, "st')
    assert "interrupted" in attnres("status", tmp_path).stdout
    assert assert_resumes_exactly(run_file, tmp_path, undisturbed) >= 100


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_current_step(run_file, undisturbed, tmp_path, number):
    process = start("train", run_file, "--out", tmp_path, "--set", "checkpoint.every=1000")
    wait_for(lambda: len(curve(tmp_path)) > 1, process)
    process.send_signal(number)
    assert "resume" in process.communicate()[1]
    assert process.returncode == 128 + number
    assert max(curve(tmp_path)) == assert_resumes_exactly(run_file, tmp_path, undisturbed)


@pytest.mark.slow
def test_a_failing_disk_keeps_the_last_checkpoint(run_file, undisturbed, tmp_path):
    process = start("train", run_file, "--out", tmp_path)
    wait_for(lambda: last_checkpoint(tmp_path), process)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (100, 100))
    assert "File too large" in process.communicate()[1]
    assert process.returncode == 1
    assert assert_resumes_exactly(run_file, tmp_path, undisturbed) >= 100


@pytest.mark.slow
def test_four_devices_agree_with_one(run_file, tmp_path):
    for devices, fsdp in ((1, 1), (4, 2)):
        settings = ["--set", "train.steps=30", "--set", f"mesh.fsdp={fsdp}", "--cpu-devices", devices]
        attnres("train", run_file, "--out", tmp_path / str(devices), *settings)
    one, four = (read_json(tmp_path / name / "result.json") for name in "14")
    assert four["mesh"]["data"] == four["mesh"]["fsdp"] == 2
    assert four["identity"] == one["identity"]
    assert four["val_loss"] == pytest.approx(one["val_loss"], abs=1e-4)


def test_a_run_that_is_done_is_left_as_it_is(run_file, undisturbed, tmp_path):
    copy = shutil.copytree(undisturbed, tmp_path / "copy")
    assert "already done" in attnres("train", run_file, "--out", copy).stderr
    assert (copy / "result.json").read_bytes() == (undisturbed / "result.json").read_bytes()


@pytest.mark.slow
def test_mid_training_starts_from_the_other_runs_weights(run_file, undisturbed, tmp_path):
    shutil.copytree(undisturbed, tmp_path / "parent")
    settings = [f"--set={one}" for one in ("train.init_from=parent", "data.context=32", "train.steps=5")]
    attnres("train", run_file, "--out", "child", *settings, cwd=tmp_path)
    assert curve(undisturbed)[1] > 5 and curve(tmp_path / "child")[1] < 3.3


@pytest.mark.slow
def test_a_terminal_gets_a_bar(run_file, tmp_path):
    ours, theirs = pty.openpty()
    command = [*ATTNRES, "train", run_file, "--out", tmp_path]
    with subprocess.Popen(command, stderr=theirs, env={**os.environ, "TERM": "xterm", "COLUMNS": "120"}):
        os.close(theirs)
        screen = b""
        try:
            while chunk := os.read(ours, 4096):
                screen += chunk
        except OSError:
            os.close(ours)
    assert "\u2501".encode() in screen and b"tokens/s" in screen


@pytest.mark.slow
def test_monitoring_leaves_the_result_alone(run_file, undisturbed, tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    logging = "logging={tensorboard: true, wandb_project: test, profile_step: 25, peak_flops: 1e12,"
    logging += " eval_every: 300, diagnostics_every: null}"
    attnres("train", run_file, "--out", tmp_path, "--set", logging, env={**os.environ, "HOME": str(run_file.parent)})
    result, lines = read_json(tmp_path / "result.json"), read_metrics(tmp_path)
    assert result["val_loss"] == read_json(undisturbed / "result.json")["val_loss"]
    assert [line.step for line in lines if line.val_loss is not None] == [300, 600]
    assert lines[3].mfu == pytest.approx(lines[3].tokens_per_second * result["flops"] / result["tokens"] / 1e12)

    events, logged = next(tmp_path.glob("tensorboard/events*")).read_bytes(), {}
    while events:
        length = int.from_bytes(events[:8], "little")
        event, events = Event.FromString(events[12 : 12 + length]), events[16 + length :]
        logged.update((event.step, value.simple_value) for value in event.summary.value if value.tag == "loss")
    assert logged == pytest.approx(curve(tmp_path))
    assert b"val_loss" in next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert list(tmp_path.glob("profile/**/*.xplane.pb"))
