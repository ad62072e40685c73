"""Records, locks and token stores on an in-memory object store that can neither rename nor append."""

import time
import uuid

import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import analysis
from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import locate
from attnres_jax.data.corpus import open_corpus
from attnres_jax.records.metrics import MetricsLine, read_metrics
from attnres_jax.records.outcomes import read_outcomes
from attnres_jax.records.run import RunRecord
from attnres_jax.records.study import StudyManifest
from attnres_jax.training.monitoring import Monitor
from sweeps.folders import locks
from tests.support.helpers import MICRO, SAMPLES, make_config, read_json


@pytest.fixture
def bucket(monkeypatch):
    plain_open = MemoryFileSystem._open

    def open_object(self, path, mode="rb", **options):
        assert "a" not in mode
        return plain_open(self, path, mode, **options)

    monkeypatch.setattr(MemoryFileSystem, "_open", open_object)
    monkeypatch.setattr(MemoryFileSystem, "mv", None)
    monkeypatch.setattr(locks, "SETTLE_SECONDS", 0)
    return locate(f"memory://bucket/{uuid.uuid4().hex}")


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


def test_a_lease_keeps_its_released_form(bucket):
    with locks.lock(bucket):
        assert list(read_json(bucket / ".lock")) == ["format", "owner", "until"]


def test_a_copied_local_lock_is_free_and_a_damaged_lease_is_named(bucket):
    (bucket / ".lock").write_bytes(b"")
    assert not locks.is_locked(bucket)
    (bucket / ".lock").write_text('{"format": 1, "owner": "somebody"}')
    with pytest.raises(UserError, match=r"\.lock is damaged \(until"):
        locks.is_locked(bucket)


def test_a_lease_excludes_others_is_renewed_and_runs_out(bucket, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.5)
    with locks.lock(bucket) as first:
        time.sleep(2)
        with locks.lock(bucket) as second:
            assert (first, second) == (True, False)
        assert locks.is_locked(bucket)
    assert not locks.is_locked(bucket)
    locks.Lease(owner="a dead host", until=time.time() - 1).write(bucket)
    with locks.lock(bucket) as third:
        assert third


def test_of_two_that_start_together_one_gets_the_lease(bucket, monkeypatch):
    rival = locks.Lease(owner="rival", until=time.time() + 60)
    monkeypatch.setattr(locks.time, "sleep", lambda _: rival.write(bucket))
    with locks.lock(bucket) as held:
        assert not held
    assert locks.Lease.read(bucket) == rival


def test_a_token_store_is_read_by_ranges(bucket):
    local = open_corpus("stdlib")
    for path in local.folder.iterdir():
        (bucket / path.name).write_bytes(path.read_bytes())
    remote, starts = open_corpus(str(bucket)), np.array([5, 1_000_000, 0])
    np.testing.assert_array_equal(remote.read("train", starts, 65), local.read("train", starts, 65))
    assert remote.digests == local.digests


@pytest.mark.slow
def test_a_report(bucket):
    analysis.fit("paper").save(str(bucket))
    assert (bucket / "loss_vs_compute.pdf").read_bytes().startswith(b"%PDF")
