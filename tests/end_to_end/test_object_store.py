"""Records, leases and token stores in a bucket, through the real gcsfs and a stand-in for Cloud Storage."""

import concurrent.futures
import contextlib
import json
import os
import threading
import time

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import analysis
from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import delete_tree, locate
from attnres_jax.data import batches, checksums
from attnres_jax.data.corpus import open_corpus
from attnres_jax.data.store import TokenStore
from attnres_jax.nn.sharding import sharding
from attnres_jax.parallel.mesh import make_mesh
from attnres_jax.records import leases
from attnres_jax.records.metrics import MetricsLine, read_metrics
from attnres_jax.records.run import RunRecord
from attnres_jax.records.study import StudyManifest, read_outcomes
from attnres_jax.training.monitoring import Monitor
from sweeps.cli import app, training
from sweeps.launchers.scheduler import prepare_shipment
from sweeps.process.stop_request import StopRequest
from tests.support.helpers import MICRO, SAMPLES, attnres, make_config, read_json, wait_for
from tests.sweeps.launchers.support import recorder, study_file


@pytest.fixture
def bucket(storage):
    return locate("gs://study/folder")


def test_records_and_metrics(bucket):
    run = bucket / "runs/a-1"
    RunRecord.claim(run)
    assert RunRecord.read(run) is None
    record = RunRecord.read(next(SAMPLES.glob("study/runs/*")))
    record.write(run)
    assert RunRecord.read(run) == record
    for start, steps in ((0, [1, 2, 3]), (2, [3, 4])):
        with Monitor(make_config(MICRO), run, "1", start, active=True) as monitor:
            for step in steps:
                monitor.log(MetricsLine(step=step, tokens=step))
    assert [line.step for line in read_metrics(run)] == [1, 2, 3, 4]
    assert read_outcomes(bucket) == {"a-1": None}
    with pytest.raises(UserError, match="holds something else"):
        StudyManifest.claim(run)


def test_a_mistyped_bucket_is_named_and_not_created(storage):
    with pytest.raises(UserError, match="The bucket of gs://stduy/folder does not exist"):
        StudyManifest.claim(locate("gs://stduy/folder"))
    assert list(storage.buckets) == ["study"]


ANONYMOUS = (401, "Anonymous caller does not have storage.objects.list access to the Google Cloud Storage bucket.")
WITHOUT_ROLE = (403, "me@example.com does not have storage.objects.create access to the Google Cloud Storage object.")


@pytest.mark.parametrize(
    ("refusals", "message"),
    [
        ({"GET": ANONYMOUS}, "no valid credentials for gs://study/.*gcloud auth application-default login"),
        ({"POST": ANONYMOUS}, "no valid credentials for gs://study/out"),
        ({"GET": WITHOUT_ROLE}, "may not use gs://study/.*me@example.com.*roles/storage.objectAdmin"),
        ({"POST": WITHOUT_ROLE}, "may not use gs://study/out"),
        (None, "The bucket of gs://study/out does not exist"),
    ],
)
@pytest.mark.parametrize(
    "command", ["sweep", "launch slurm", "launch tpu --name=a --zone=z", "launch jobset --image=a"]
)
def test_a_bucket_that_cannot_be_used_gives_one_message_and_nothing_is_submitted(
    storage, tmp_path, monkeypatch, command, refusals, message
):
    calls = [recorder(tmp_path / program)[1] for program in ("sbatch", "gcloud", "kubectl")]
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(training, "outlive_terminal", lambda: None)
    monkeypatch.setattr(StopRequest, "from_signals", StopRequest)
    storage.refusals = refusals or {}
    if refusals is None:
        storage.buckets.clear()
    with pytest.raises(UserError, match=message):
        CliRunner().invoke(app, [*command.split(), "smoke", "--out=gs://study/out"], catch_exceptions=False)
    assert not any(made() for made in calls)


def last_lease(folder):
    return leases.Lease.read_file(leases._path(folder, leases._last_number(folder)))


def test_a_lease_without_a_process_or_a_checksum_holds(bucket):
    (bucket / ".lock").write_text(f'{{"format": 1, "owner": "another", "until": {time.time() + 60}}}')
    assert leases.is_held(bucket)


def test_a_lease_keeps_its_released_form(bucket):
    with leases.hold(bucket):
        assert list(read_json(bucket / ".lock")) == ["format", "owner", "until", "process", "checksum"]


@pytest.mark.parametrize("content", [b"", b'{"format": 1, "owner": "somebody"}'])
def test_a_copied_local_lock_or_a_damaged_lease_blocks_nothing(bucket, content):
    (bucket / ".lock").write_bytes(content)
    assert not leases.is_held(bucket)
    with leases.hold(bucket) as held:
        assert held and leases.is_held(bucket)


def test_a_lease_excludes_others_is_renewed_despite_errors_and_runs_out(bucket, storage, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 1.5)

    def uploads():
        return sum(verb == "POST" for verb, _ in storage.requests)

    with leases.hold(bucket) as first:
        first_end = last_lease(bucket).until
        storage.refused_uploads = "lock"
        before = uploads()
        wait_for(lambda: uploads() > before + 2, None)
        storage.refused_uploads = None
        wait_for(lambda: last_lease(bucket).until > first_end + 1.5, None, timeout=30)
        with leases.hold(bucket) as second:
            assert (first, second) == (True, False)
    assert not leases.is_held(bucket)
    (bucket / ".lock.99").write_text(leases.Lease(owner="a dead host", until=time.time() - 1).to_text())
    with leases.hold(bucket) as third:
        assert third


def test_of_many_that_find_a_run_free_at_once_one_gets_it(bucket, monkeypatch):
    rivals = 4
    all_here = threading.Barrier(rivals, timeout=30)
    create = leases._create_file

    def create_together(*arguments):
        all_here.wait()
        return create(*arguments)

    def contend(_):
        with leases.hold(bucket) as held:
            all_here.wait()
            return held

    monkeypatch.setattr(leases, "_create_file", create_together)
    for _ in range(2):  # The second time, they take over a lease that has ended.
        with concurrent.futures.ThreadPoolExecutor(rivals) as pool:
            assert sum(pool.map(contend, range(rivals))) == 1


def test_a_holder_whose_lease_was_taken_over_ends_itself(bucket, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.3)
    statuses = []
    monkeypatch.setattr(leases.os, "_exit", statuses.append)
    with leases.hold(bucket):
        (bucket / ".lock.1").write_text(leases.Lease(owner="successor", until=time.time() + 60).to_text())
        wait_for(lambda: statuses, None, timeout=30)
    assert set(statuses) == {75} and leases.is_held(bucket)


def test_a_small_store_is_held_and_of_a_large_one_each_row_is_read_once_in_one_go(bucket, storage, monkeypatch):
    local = open_corpus(str(SAMPLES / "store"))
    for path in local.folder.iterdir():
        (bucket / path.name).write_bytes(path.read_bytes())
    held = TokenStore.open(bucket)
    storage.requests.clear()
    np.testing.assert_array_equal(held.read("train", np.array([7]), 17), local.read("train", np.array([7]), 17))
    assert storage.requests == []

    monkeypatch.setattr(checksums, "MOST_HELD_BYTES", 0)
    remote = TokenStore.open(bucket)
    assert remote.digests == local.digests

    calls = []
    cat_ranges = type(bucket.fs).cat_ranges
    monkeypatch.setattr(bucket.fs, "cat_ranges", lambda *given, **options: record(*given, **options))

    def record(paths, *arguments, **options):
        calls.append(len(paths))
        return cat_ranges(bucket.fs, paths, *arguments, **options)

    # Two devices hold each row, and one row is there twice, as in a padded batch.
    layout = sharding(make_mesh({"data": 4, "tensor": 2}, jax.devices()), ["batch"])
    windows = np.array([5, 40, 0, 5])
    batch = batches.load(remote, "train", windows, 16, layout)
    np.testing.assert_array_equal(batch, local.read("train", windows * 16, 17))
    assert calls == [3]


@pytest.mark.parametrize(
    "command",
    [
        "plan smoke --devices=8",
        "launch slurm smoke --out=gs://study/out --dry-run",
        "launch slurm smoke --out=gs://study/out --workers=2 --dry-run",
        "launch tpu smoke --out=gs://study/out --name=pod --zone=z --dry-run",
        "launch jobset smoke --out=gs://study/out --dry-run",
    ],
)
def test_a_plan_or_a_dry_run_contacts_no_bucket(storage, command):
    in_bucket = ["data.corpus", "data.eval_corpora.other", "train.init_from"]
    arguments = [*command.split(), *(f"--set={key}=gs://study/{key}" for key in in_bucket)]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    assert storage.requests == []
    # With --out a plan does look, so the stand-in would have noticed.
    with contextlib.suppress(UserError):
        CliRunner().invoke(app, ["plan", "smoke", "--out=gs://study/out"], catch_exceptions=False)
    assert storage.requests


@pytest.mark.slow
def test_a_report(bucket):
    analysis.fit("paper").save(str(bucket))
    assert (bucket / "loss_vs_compute.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
def test_a_launched_worker_keeps_its_programs_in_the_bucket_and_succeeds_although_runs_do_not(storage, tmp_path):
    variants = {
        "prenorm": {},
        "wild": {"residual.scheme": "prenorm", "optimizer.lr": 1e30},
        "huge": {"residual.scheme": "prenorm", "model.mlp_width": 2**42},
    }
    study = study_file(tmp_path, variants=variants)
    shipment = prepare_shipment(str(study), "gs://study/out", [], dry_run=False, doctor=False)

    def start_pod():
        return attnres(*shipment.arguments, cwd=tmp_path, env={**os.environ, **shipment.environment}).stderr

    def programs():
        return {name: made for name, made in storage.buckets["study"].items() if "/.compiled/" in name}

    assert start_pod().count("ran out of memory") == 3
    runs = json.loads(attnres("status", "gs://study/out", "--json").stdout)["runs"]
    assert [run["status"] for run in runs] == ["finished", "diverged", "failed"]
    assert "out/report/index.html" in storage.buckets["study"]

    compiled = programs()
    (finished,) = {name.split("/")[2] for name in storage.buckets["study"] if "runs/a-prenorm" in name}
    delete_tree(locate(f"gs://study/out/runs/{finished}"))
    storage.requests.clear()
    after_restart = start_pod()
    assert "ran out of memory" not in after_restart and "finished, validation loss" in after_restart
    assert programs() == compiled and any(".compiled/" in path and "alt=media" in path for _, path in storage.requests)
