import types

import jax
import numpy as np
import pytest

from attnres_jax.config import DataConfig
from attnres_jax.data.batches import load, training_windows, validation_windows
from attnres_jax.data.store import TokenStore
from tests.attnres_jax.data.stores import CONTEXT, counting_store


def training_batches(corpus, context, batch, seed, steps=250):
    windows = training_windows(corpus, context, batch, seed)
    return [corpus.read("train", windows[step] * context, context + 1) for step in range(steps)]


def test_a_host_reads_only_the_rows_of_its_devices(tmp_path, monkeypatch):
    corpus = counting_store(tmp_path)
    requests = []
    read = TokenStore.read

    def recording_read(store, split, starts, length):
        requests.append(starts.tolist())
        return read(store, split, starts, length)

    monkeypatch.setattr(TokenStore, "read", recording_read)
    layout = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))
    batch = load(corpus, "train", np.array([7, 1, 5, 3]), CONTEXT, layout)
    assert requests == [[4, 12, 20, 28]]
    assert np.asarray(batch).tolist() == [list(range(start, start + 5)) for start in (28, 4, 20, 12)]

    # A host that has only the second of the two devices.
    second_host = types.SimpleNamespace(addressable_devices_indices_map=lambda shape: {1: (slice(2, 4), slice(None))})
    monkeypatch.setattr(jax, "make_array_from_callback", lambda shape, layout, rows_at: rows_at(slice(2, 4)))
    assert load(corpus, "train", np.array([7, 1, 5, 3]), CONTEXT, second_host)[:, 0].tolist() == [20, 12]
    assert requests[1:] == [[12, 20]]


def test_a_batch_depends_on_the_seed_and_the_step_alone(tmp_path):
    first, again, other = (training_windows(counting_store(tmp_path), CONTEXT, 8, seed) for seed in (1, 1, 2))
    in_order = [first[step] for step in range(200)]
    for step in (199, 3, 130):
        np.testing.assert_array_equal(again[step], in_order[step])
        assert not np.array_equal(other[step], in_order[step])


def test_a_continued_run_sees_the_rest_of_the_epoch_at_any_batch_size(tmp_path):
    corpus = counting_store(tmp_path)
    parent = training_windows(corpus, CONTEXT, 8, seed=3)
    child = training_windows(corpus, CONTEXT, 12, seed=3, skip=50 * 8)
    seen = [parent[step] for step in range(50)] + [child[step] for step in range(50)]
    assert sorted(np.concatenate(seen)) == list(range(1000))


def test_each_epoch_shows_every_target_once_in_a_new_order(tmp_path):
    batches = training_batches(counting_store(tmp_path), CONTEXT, 8, 0)
    one, two = (np.concatenate([batches[step] for step in range(start, start + 125)]) for start in (0, 125))
    for epoch in (one, two):
        assert sorted(epoch[:, 1:].flat) == list(range(1, 4001))
        assert (np.diff(epoch) == 1).all()
    assert (one[:, 0] == two[:, 0]).mean() < 0.02


def test_a_sorted_corpus_gives_mixed_batches(tmp_path):
    batches = training_batches(counting_store(tmp_path, windows=10_000), CONTEXT, 64, 0, steps=100)
    starts = np.stack([batches[step][:, 0] for step in range(100)]) / 40_000
    assert all(len(set((4 * row).astype(int))) == 4 for row in starts)
    assert abs(np.corrcoef(starts.ravel()[:-1], starts.ravel()[1:])[0, 1]) < 0.05
    assert 0.7 < starts.mean(axis=1).std() / (12 * 64) ** -0.5 < 1.3


@pytest.mark.parametrize("batch", [1, 7, 64])
def test_validation_is_one_set_at_any_batch_size(tmp_path, batch):
    data = DataConfig(context=CONTEXT, eval_tokens=10 * CONTEXT)
    found = np.concatenate([ids[real] for ids, real in validation_windows(counting_store(tmp_path), data, batch)])
    assert found.tolist() == list(range(0, 50, 5))
