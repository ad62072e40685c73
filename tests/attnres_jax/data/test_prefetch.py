import contextlib
import threading
import time

import pytest

from attnres_jax.data import batches, prefetch
from attnres_jax.data.prefetch import Prefetcher
from attnres_jax.training import loader
from attnres_jax.training.loader import Loader
from tests.attnres_jax.training.runs import train


def test_reads_overlap_and_come_in_order():
    all_under_way = threading.Barrier(4, timeout=30)

    def read(key):
        all_under_way.wait()
        time.sleep(0.001 * (-key % 4))
        return key

    with contextlib.closing(Prefetcher(read, range(40))) as read_ahead:
        assert list(read_ahead) == list(range(40))


def test_an_error_waits_for_its_turn_and_only_a_few_batches_are_read_ahead():
    keys = iter(range(2, -1000, -1))
    with contextlib.closing(Prefetcher(lambda key: 2 // key, keys)) as read_ahead:
        assert (next(read_ahead), next(read_ahead)) == (1, 2)
        with pytest.raises(ZeroDivisionError):
            next(read_ahead)
    assert next(keys) == 2 - 3 - prefetch._BATCHES_AHEAD


def test_waiting_for_data_is_measured_and_is_no_training_time(tmp_path, monkeypatch, capsys):
    quick = train(tmp_path / "quick")
    load = batches.load
    release = threading.Semaphore(0)

    def slow(store, split, *arguments):
        if split == "train":
            release.acquire(timeout=30)
            time.sleep(0.2)
        return load(store, split, *arguments)

    def asking(self, state, take=Loader.next_batch):
        release.release()  # So no batch is ready before it is needed.
        return take(self, state)

    monkeypatch.setattr(batches, "load", slow)
    monkeypatch.setattr(prefetch, "_THREADS", 1)
    monkeypatch.setattr(Loader, "next_batch", asking)
    monkeypatch.setattr(loader, "_NOTABLE_WAIT_SECONDS", 0.3)
    starved = train(tmp_path / "starved")
    assert starved.val_loss == quick.val_loss
    assert starved.clock.data > 1.5 and starved.clock.steady < starved.clock.data
    assert capsys.readouterr().err.count("s for data") == 1
