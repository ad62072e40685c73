"""Records, locks and token stores on an in-memory object store that can neither rename nor append."""

import time
import uuid

import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import analysis
from attnres_jax import records
from attnres_jax.base.errors import UserError
from attnres_jax.data.corpus import open_corpus
from attnres_jax.training.monitoring import Monitor
from sweeps.running import locks
from tests.support.helpers import MICRO, make_config


@pytest.fixture
def bucket(monkeypatch):
    plain_open = MemoryFileSystem._open

    def open_object(self, path, mode="rb", **options):
        assert "a" not in mode
        return plain_open(self, path, mode, **options)

    monkeypatch.setattr(MemoryFileSystem, "_open", open_object)
    monkeypatch.setattr(MemoryFileSystem, "mv", None)
    monkeypatch.setattr(locks, "SETTLE_SECONDS", 0)
    return records.locate(f"memory://bucket/{uuid.uuid4().hex}")


def test_records_and_metrics(bucket):
    run = bucket / "runs/a-1"
    assert records.claim(run, records.RUN) is None
    records.write(run / records.RUN, {"identity": "1"})
    for start, steps in ((0, [1, 2, 3]), (2, [3, 4])):
        with Monitor(make_config(MICRO), run, "1", start, active=True) as monitor:
            for step in steps:
                monitor.log({"step": step})
    assert [line["step"] for line in records.read_metrics(run)] == [1, 2, 3, 4]
    assert records.read_outcomes(bucket) == {"a-1": None}
    with pytest.raises(UserError, match="holds something else"):
        records.claim(run, records.STUDY)


def test_a_lease_excludes_others_is_renewed_and_runs_out(bucket, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.5)
    with locks.lock(bucket) as first:
        time.sleep(2)
        with locks.lock(bucket) as second:
            assert (first, second) == (True, False)
        assert locks.is_locked(bucket)
    assert not locks.is_locked(bucket)
    records.write(bucket / records.LOCK, {"owner": "a dead host", "until": time.time() - 1})
    with locks.lock(bucket) as third:
        assert third


def test_of_two_that_start_together_one_gets_the_lease(bucket, monkeypatch):
    rival = {"owner": "rival", "until": time.time() + 60}
    monkeypatch.setattr(locks.time, "sleep", lambda _: records.write(bucket / records.LOCK, rival))
    with locks.lock(bucket) as held:
        assert not held
    assert records.read(bucket / records.LOCK)["owner"] == "rival"


def test_a_token_store_is_read_by_ranges(bucket):
    local = open_corpus("stdlib")
    for path in local.folder.iterdir():
        (bucket / path.name).write_bytes(path.read_bytes())
    remote, starts = open_corpus(str(bucket)), np.array([5, 1_000_000, 0])
    np.testing.assert_array_equal(remote.read("train", starts, 65), local.read("train", starts, 65))
    assert remote.digests == local.digests


def test_a_report(bucket):
    analysis.fit("paper").save(str(bucket))
    assert (bucket / "loss_vs_compute.pdf").read_bytes().startswith(b"%PDF")
