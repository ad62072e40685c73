"""Damaged checkpoints: each is found, set aside and passed over, and the run ends as if nothing had happened."""

import errno
import json
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import NamedSharding, PartitionSpec
from typer.testing import CliRunner

from attnres_jax.base.errors import UserError
from attnres_jax.parallel import runtime
from attnres_jax.parallel.mesh import make_mesh
from attnres_jax.records.checkpoints import kept_steps, list_checkpoints
from attnres_jax.records.heartbeat import Heartbeat
from attnres_jax.records.metrics import read_metrics
from attnres_jax.records.run import Result
from attnres_jax.training import checkpoints, verification
from attnres_jax.training.checkpoints import (
    CheckpointWriter,
    DamagedCheckpointError,
    SavedProgress,
    checksums,
    load_weights,
    read_progress,
)
from attnres_jax.training.program import Program, TrainState
from attnres_jax.training.stopwatch import NO_TIME, Stopwatch
from attnres_jax.training.verification import verify_weights
from sweeps.cli import app
from tests.attnres_jax.training.runs import curve, flip_bits, plan, train, truncate
from tests.support.helpers import ROOT, free_port, read_json
from tests.support.marks import slow_except


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """A finished run that keeps the steps 8 and 12."""
    folder = tmp_path_factory.mktemp("undisturbed")
    train(folder)
    return folder


@pytest.fixture
def run(undisturbed, tmp_path):
    """The same run, killed just before it wrote its result."""
    shutil.copytree(undisturbed, tmp_path / "run")
    (tmp_path / "run/result.json").unlink()
    return tmp_path / "run"


def like():
    planned = plan()
    return Program(planned.config, planned.account.vocab_size, make_mesh({}, jax.devices()[:1])).abstract_state.weights


def by_formula(array):
    """The stored formula, in Python's integers."""
    total = 0
    for position, word in enumerate(array.view(np.uint32).ravel().tolist()):
        mixed = (word + position * 0x9E3779B9) % 2**32
        mixed = (mixed ^ mixed >> 16) * 0x85EBCA6B % 2**32
        total += mixed ^ mixed >> 13
    return total % 2**32


@pytest.mark.parametrize("layout", [(), ("fsdp", None, "tensor")])
def test_a_checksum_is_the_same_on_every_mesh(layout):
    array = np.random.default_rng(0).normal(size=(4, 3, 6)).astype(np.float32)
    mesh = make_mesh({"data": 2, "fsdp": 2, "tensor": 2}, jax.devices())
    sharded = jax.device_put(array, NamedSharding(mesh, PartitionSpec(*layout)))
    assert checksums({"a": sharded}) == {"a": by_formula(array)}


@given(st.integers(0, 23), st.integers(1, 23), st.integers(0, 31))
def test_a_checksum_shows_one_flip_two_alike_and_a_swap(first, distance, bit):
    words = np.random.default_rng(0).normal(size=24).astype(np.float32).view(np.uint32)
    both = [first, (first + distance) % 24]
    changed = {name: words.copy() for name in ("same", "one", "two", "swap")}
    changed["one"][first] ^= np.uint32(1 << bit)
    changed["two"][both] ^= np.uint32(1 << bit)
    changed["swap"][both] = words[both[::-1]]
    assert len(set(checksums({name: one.view(np.float32) for name, one in changed.items()}).values())) == 4


def change_the_clock(checkpoint):
    path = checkpoint / "progress/metadata"
    path.write_text(path.read_text().replace('"steady_steps": 11', '"steady_steps": 10'))


def put_another_step_there(checkpoint):
    shutil.rmtree(checkpoint)
    shutil.copytree(checkpoint.with_name("8"), checkpoint)


def mix_in_older_weights(checkpoint):
    shutil.rmtree(checkpoint / "weights")
    shutil.copytree(checkpoint.with_name("8") / "weights", checkpoint / "weights")


DAMAGE = {
    "a flipped weight": lambda checkpoint: flip_bits(checkpoint / "weights"),
    "a flipped moment": lambda checkpoint: flip_bits(checkpoint / "optimizer"),
    "truncated weights": lambda checkpoint: truncate(checkpoint / "weights"),
    "no manifest": lambda checkpoint: (checkpoint / "weights/manifest.ocdbt").unlink(),
    "no optimizer": lambda checkpoint: shutil.rmtree(checkpoint / "optimizer"),
    "no marker": lambda checkpoint: (checkpoint / "commit_success.txt").unlink(),
    "no progress": lambda checkpoint: (checkpoint / "progress/metadata").unlink(),
    "another clock": change_the_clock,
    "another step": put_another_step_there,
    "older weights": mix_in_older_weights,
}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind", slow_except(["older weights"], list(DAMAGE)))
def test_the_run_goes_on_from_the_older_checkpoint(run, undisturbed, kind, capsys):
    DAMAGE[kind](run / "checkpoints/12")
    damaged = contents(run / "checkpoints/12")
    result = train(run)

    assert (result.resumed_from_step, result.val_loss) == (8, Result.read(undisturbed).val_loss)
    assert f"The checkpoint {run / 'checkpoints/12'} is damaged" in capsys.readouterr().err
    assert contents(run / "damaged/checkpoints-12") == damaged
    # A process's first step has a line of its own, and is not timed.
    assert [step for step, _ in curve(run)] == [1, 2, 4, 6, 8, 9, 10, 12]
    assert [line.step for line in read_metrics(run) if line.val_loss] == [12]
    assert result.clock.steady_steps == 10
    assert kept_steps(run) == [8, 12]


@pytest.mark.slow
def test_with_no_intact_checkpoint_it_starts_again_and_overwrites_nothing_set_aside(run, undisturbed):
    (run / "damaged/checkpoints-8").mkdir(parents=True)
    for step in ("8", "12"):
        DAMAGE["truncated weights"](run / "checkpoints" / step)
    result = train(run)
    assert (result.resumed_from_step, result.val_loss) == (0, Result.read(undisturbed).val_loss)
    assert curve(run) == curve(undisturbed)
    assert {path.name for path in (run / "damaged").iterdir()} == {"checkpoints-8", "checkpoints-8.2", "checkpoints-12"}


@pytest.mark.slow
def test_a_truncated_checkpoint_without_checksums_is_passed_over_too(run, undisturbed):
    for path in run.glob("checkpoints/*/progress/metadata"):
        clock = read_json(path)["clock"]
        del clock["steady_device_seconds"]
        path.write_text(json.dumps({"format": 1, "clock": clock}))
    DAMAGE["truncated weights"](run / "checkpoints/12")
    result = train(run)
    assert (result.resumed_from_step, result.val_loss) == (8, Result.read(undisturbed).val_loss)


def test_a_checkpoint_of_the_first_release_verifies_unless_it_is_truncated(sample_run):
    (checkpoint,) = list_checkpoints(sample_run)
    verify_weights(checkpoint)
    truncate(checkpoint.folder / "weights")
    with pytest.raises(DamagedCheckpointError, match="weights/ cannot be read"):
        verify_weights(checkpoint)


@pytest.mark.slow
def test_a_single_flipped_bit_is_found_or_changes_nothing(tmp_path):
    random = np.random.default_rng(0)
    weights = {"w": jax.numpy.asarray(random.normal(size=(64, 64)), np.float32)}
    with CheckpointWriter(tmp_path, keep=1) as writer:
        writer.save(
            1, TrainState(weights, {"adamw": optax.scale_by_adam().init(weights)}), SavedProgress(clock=NO_TIME)
        )

    causes = []
    for name, content in sorted(contents(tmp_path / "checkpoints/1/weights").items()):
        path = tmp_path / "checkpoints/1/weights" / name
        for position in random.integers(len(content), size=6):
            path.write_bytes(content[:position] + bytes([content[position] ^ 4]) + content[position + 1 :])
            try:
                np.testing.assert_array_equal(load_weights(tmp_path, weights)["w"], weights["w"])
            except DamagedCheckpointError as error:
                causes.append(str(error))
            except (KeyError, AttributeError, TypeError, ValueError):
                # Orbax's JSON has no checksum, so a changed key there proves nothing.
                assert name.parts[0] in ("_METADATA", "_sharding", "array_metadatas")
        path.write_bytes(content)
    assert any("'w' in weights/ does not match its checksum" in cause for cause in causes)


def test_weights_load_from_any_kept_step_and_never_from_another(run):
    older = load_weights(run, like(), step=8)
    assert not np.array_equal(older["embedding"], load_weights(run, like())["embedding"])
    with pytest.raises(UserError, match=r"no checkpoint of step 4\. The steps that it keeps are: 8, 12"):
        load_weights(run, like(), step=4)
    with pytest.raises(UserError, match="of another model: only one of them has 'extra'"):
        load_weights(run, like() | {"extra": like()["embedding"]})

    mix_in_older_weights(run / "checkpoints/12")
    before = contents(run)
    with pytest.raises(DamagedCheckpointError, match="checkpoints/12 is damaged: 'embedding' in weights/ does not"):
        load_weights(run, like())
    assert contents(run) == before


@pytest.mark.parametrize("kind", ["a flipped weight", "older weights", "no marker"])
def test_status_and_export_name_a_finished_runs_damage_and_their_remedy_works(undisturbed, tmp_path, kind, monkeypatch):
    def attnres(*arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    monkeypatch.setattr(runtime, "configure", lambda: None)  # It would change this whole process.
    run = shutil.copytree(undisturbed, tmp_path / "run")
    assert "damage" not in json.loads(attnres("status", run, "--json").stdout)["runs"][0]
    DAMAGE[kind](run / "checkpoints/12")
    remedy = f"delete {run / 'result.json'} and repeat"
    shown = attnres("status", run)
    assert remedy in shown.stderr and "weights unusable" in shown.stdout
    with pytest.raises(UserError, match=remedy):
        attnres("export", run, "--out", tmp_path / "export")

    (run / "result.json").unlink()
    assert train(run).val_loss == Result.read(undisturbed).val_loss
    assert attnres("status", run).stderr == ""


def test_a_lost_result_is_rebuilt_without_the_optimizers_state(run, undisturbed):
    older, last = list_checkpoints(run)
    older.remove()
    last.drop_optimizer()
    assert not (last.folder / "optimizer").exists()
    result, expected = train(run), Result.read(undisturbed)
    assert (result.resumed_from_step, result.val_loss, result.seconds) == (12, expected.val_loss, expected.seconds)
    assert result.shares == expected.shares
    assert read_metrics(run) == read_metrics(undisturbed)


@pytest.mark.parametrize(
    "error",
    [
        ValueError("UNAVAILABLE: Error reading gs://bucket/run: All retry attempts failed"),
        ValueError("Error reading local file: [OS error 24: Too many open files]"),
        PermissionError(errno.EACCES, "Permission denied"),
        MemoryError(),
        TypeError("restore() got an unexpected keyword argument"),
        KeyError("write_shape"),
        ValueError("Requested shape (3,) is not compatible with the stored shape"),
        jax.errors.JaxRuntimeError("FAILED_PRECONDITION: the device has halted"),
    ],
)
def test_an_error_that_proves_no_damage_sets_nothing_aside(run, error, monkeypatch):
    def fail(*_, **__):
        raise LookupError("Encountered error while reading array index") from error

    monkeypatch.setattr(checkpoints.ocp.StandardCheckpointHandler, "restore", fail)
    with pytest.raises(LookupError):
        train(run)
    assert kept_steps(run) == [8, 12]


def test_a_full_disk_is_recognised_in_tensorstores_words(tmp_path):
    error = ValueError("RESOURCE_EXHAUSTED: Failed to write to file [os_error_code='28']")
    plain = verification.as_os_error(error, tmp_path)
    assert (plain.errno, plain.filename) == (errno.ENOSPC, str(tmp_path))


FAILING_STORAGE = """
import gc, pathlib, resource, sys, time
import jax.numpy as jnp, numpy as np, optax
from attnres_jax.parallel import runtime
from attnres_jax.training import checkpoints
from attnres_jax.training.stopwatch import NO_TIME
from attnres_jax.training.program import TrainState

runtime.configure()
folder = pathlib.Path(sys.argv[1])
weights = {f"w{i}": jnp.asarray(np.random.default_rng(i).random((100, 100)), jnp.float32) for i in range(20)}
state = TrainState(weights, {"adamw": optax.scale_by_adam().init(weights)})
for step, limit in enumerate([-1, 0, 100, 3000, 20000]):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))
    try:
        with checkpoints.CheckpointWriter(folder, keep=1) as writer:
            writer.save(step, state, checkpoints.SavedProgress(clock=NO_TIME))
    except OSError as error:
        print(error.errno)
checkpoints.load_weights(folder, weights)

max(folder.glob("checkpoints/0/weights/*/d/*"), key=lambda path: path.stat().st_size).write_bytes(b"")
try:
    checkpoints.load_weights(folder, weights)
except checkpoints.DamagedCheckpointError:
    print("damaged")
time.sleep(0.3)
gc.collect()
"""


@pytest.mark.slow
def test_a_failed_save_or_restore_is_one_error_and_prints_nothing(tmp_path):
    done = subprocess.run([sys.executable, "-c", FAILING_STORAGE, tmp_path], capture_output=True, text=True, cwd=ROOT)
    assert done.stdout.split() == [str(errno.EFBIG)] * 4 + ["damaged"], done.stderr
    assert "Traceback" not in done.stderr


ABANDONED_WRITE = """
from attnres_jax.training import verification

async def async_serialize_from_host():
    pass

async def of_the_user():
    pass

verification.hide_echoes()
async_serialize_from_host()
of_the_user()
"""


@pytest.mark.slow
def test_only_orbaxs_abandoned_writes_go_without_a_warning():
    done = subprocess.run([sys.executable, "-c", ABANDONED_WRITE], capture_output=True, text=True, cwd=ROOT)
    assert "'of_the_user' was never awaited" in done.stderr
    assert "async_serialize_from_host" not in done.stderr


def test_device_seconds_count_each_part_by_its_own_devices():
    on_eight = Stopwatch(NO_TIME, devices=8)
    on_eight.add_steady_steps(30, seconds=10.0)
    on_one = Stopwatch(on_eight.clock, devices=1)
    on_one.add_steady_steps(10, seconds=20.0)
    assert on_one.device_seconds_for(40) == 8 * 10 + 1 * 20
    assert on_one.seconds_for(40) == 30

    without_device_seconds = on_eight.clock.model_copy(update={"steady_device_seconds": None})
    assert Stopwatch(without_device_seconds, devices=8).device_seconds_for(30) == 8 * 10


@pytest.mark.slow
def test_a_stopped_run_has_a_heartbeat_and_resumes_on_fewer_devices(tmp_path, undisturbed, monkeypatch):
    assert train(tmp_path, stop_at=6) is None
    heartbeat = Heartbeat.last(tmp_path)
    assert heartbeat.step == 6 and heartbeat.age < 60
    on_eight = read_progress(list_checkpoints(tmp_path)[-1]).clock.steady

    two = jax.devices()[:2]
    monkeypatch.setattr(jax, "devices", lambda: two)
    monkeypatch.setattr(jax, "device_count", lambda: 2)
    result = train(tmp_path)
    on_two = result.clock.steady - on_eight
    assert result.seconds == pytest.approx((8 * on_eight + 2 * on_two) * 12 / 10)
    assert [share.split()[0] for share in result.shares] == ["8", "2"]
    assert result.val_loss == pytest.approx(Result.read(undisturbed).val_loss, abs=1e-4)
    assert Heartbeat.last(tmp_path) is None


ONE_OF_TWO_HOSTS = """
import pathlib, sys
import jax
from attnres_jax.parallel import hosts, runtime
runtime.configure(cpu_devices=1)
from attnres_jax.training.checkpoints import CheckpointWriter, SavedProgress
from attnres_jax.training.stopwatch import NO_TIME
from attnres_jax.training.starting import find_start
from attnres_jax.training.verification import verify_weights
from sweeps.cli import app
from tests.attnres_jax.training.runs import truncate
from tests.support.helpers import make_config, make_program

folder = pathlib.Path(sys.argv[1])
program = make_program(make_config({"model": {"blocks": 1, "width": 64}, "mesh.fsdp": 2}), devices=2)
state = program.initial_state(program.initial_weights())
with CheckpointWriter(folder, keep=2) as writer:
    for step, as_fork in ((1, False), (2, True), (2, False)):
        writer.save(step, state, SavedProgress(clock=NO_TIME), as_fork)
hosts.from_leader(lambda: truncate(folder / "checkpoints/2/weights/ocdbt.process_1"))
print(find_start(program, 10, folder, None, ()).source.folder.relative_to(folder))
"""


@pytest.mark.slow
def test_two_hosts_agree_on_damage_that_only_one_of_them_reads(tmp_path):
    group = {"ATTNRES_COORDINATOR": f"127.0.0.1:{free_port()}", "ATTNRES_PROCESSES": "2", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", ONE_OF_TWO_HOSTS, tmp_path]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT}
    both = [subprocess.Popen(command, env=os.environ | group | {"ATTNRES_PROCESS_ID": n}, **options) for n in "01"]
    try:
        outputs = [host.communicate(timeout=400) for host in both]
    finally:
        for host in both:
            host.kill()
    assert [stdout.split()[-1:] for stdout, _ in outputs] == [["forks/2"]] * 2, outputs
    assert [stderr.count("is set aside") for _, stderr in outputs] == [1, 0]
    assert (tmp_path / "damaged/checkpoints-2").is_dir()
