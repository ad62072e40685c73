import itertools
import sysconfig

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attnres_jax.base.errors import UserError
from attnres_jax.config import DataConfig
from attnres_jax.data import packing, store
from attnres_jax.data.batches import load, training_windows, validation_windows
from attnres_jax.data.corpus import open_corpus, split_documents, stdlib_files
from attnres_jax.data.store import TokenStore, Vocabulary

CONTEXT = 4


def counting_store(folder, windows=1000, tokenizer="counting", first=0):
    """Sorted, and each token is its own position."""
    vocabulary = Vocabulary(name="counting", size=60_000, separator=0, fingerprint=tokenizer, dtype="uint16")
    folder.mkdir(exist_ok=True)
    np.arange(first, first + windows * CONTEXT + 1, dtype="<u2").tofile(folder / "train.bin")
    np.arange(50_000, 50_000 + 50 * CONTEXT + 1, dtype="<u2").tofile(folder / "validation.bin")
    store.write_manifest(folder, vocabulary)
    return TokenStore.open(folder)


def training_batches(corpus, context, batch, seed):
    return training_windows(corpus, context, batch, seed).map(
        lambda ids: corpus.read("train", ids * context, context + 1)
    )


def test_a_host_reads_only_the_rows_of_its_devices(tmp_path, monkeypatch):
    corpus, requests, read = counting_store(tmp_path), [], TokenStore.read
    monkeypatch.setattr(TokenStore, "read", lambda *args: requests.append(args[2].tolist()) or read(*args))
    layout = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))
    batch = load(corpus, "train", np.array([7, 1, 5, 3]), CONTEXT, layout)
    assert requests == [[28, 4], [20, 12]]
    assert np.asarray(batch).tolist() == [list(range(start, start + 5)) for start in (28, 4, 20, 12)]


def test_a_batch_depends_on_the_seed_and_the_step_alone(tmp_path):
    first, again, other = (training_batches(counting_store(tmp_path), CONTEXT, 8, seed) for seed in (1, 1, 2))
    in_order = [first[step] for step in range(200)]
    for step in (199, 3, 130):
        np.testing.assert_array_equal(again[step], in_order[step])
        assert not np.array_equal(other[step], in_order[step])


def test_each_epoch_shows_every_target_once_in_a_new_order(tmp_path):
    batches = training_batches(counting_store(tmp_path), CONTEXT, 8, 0)
    one, two = (np.concatenate([batches[step] for step in range(start, start + 125)]) for start in (0, 125))
    for epoch in (one, two):
        assert sorted(epoch[:, 1:].flat) == list(range(1, 4001))
        assert (np.diff(epoch) == 1).all()
    assert (one[:, 0] == two[:, 0]).mean() < 0.02


def test_a_sorted_corpus_gives_mixed_batches(tmp_path):
    batches = training_batches(counting_store(tmp_path, windows=10_000), CONTEXT, 64, 0)
    starts = np.stack([batches[step][:, 0] for step in range(100)]) / 40_000
    assert all(len(set((4 * row).astype(int))) == 4 for row in starts)
    assert abs(np.corrcoef(starts.ravel()[:-1], starts.ravel()[1:])[0, 1]) < 0.05
    assert 0.7 < starts.mean(axis=1).std() / (12 * 64) ** -0.5 < 1.3


@pytest.mark.parametrize("batch", [1, 7, 64])
def test_validation_is_one_set_at_any_batch_size(tmp_path, batch):
    data = DataConfig(context=CONTEXT, eval_tokens=10 * CONTEXT)
    found = np.concatenate([ids[real] for ids, real in validation_windows(counting_store(tmp_path), data, batch)])
    assert found.tolist() == list(range(0, 50, 5))


def test_each_fingerprint_follows_its_own_cause(tmp_path):
    data = DataConfig(context=CONTEXT, eval_tokens=40)
    base = packing.fingerprints(counting_store(tmp_path / "a"), data)

    def changed(other_store, **settings):
        other = packing.fingerprints(other_store, data.model_copy(update=settings))
        return {key for key in base if base[key] != other[key]}

    assert changed(counting_store(tmp_path / "moved")) == set()
    assert changed(counting_store(tmp_path / "b", first=1)) == {"corpus"}
    assert changed(counting_store(tmp_path / "c", tokenizer="other")) == {"tokenizer"}
    assert changed(counting_store(tmp_path / "a"), eval_tokens=80) == {"eval_set"}
    assert changed(counting_store(tmp_path / "a"), context=2) == {"packing", "eval_set"}


@given(st.lists(st.binary(min_size=1, max_size=30), min_size=2, max_size=40, unique=True), st.randoms())
def test_no_document_is_on_both_sides_and_order_does_not_matter(documents, random):
    splits = split_documents(documents + documents[:2])
    assert splits["train"] and splits["validation"]
    assert sorted(splits["train"] + splits["validation"]) == sorted(documents)
    assert split_documents(random.sample(documents, len(documents))) == splits


def test_the_built_in_corpus_is_whole_files_of_the_standard_library():
    corpus, files = open_corpus("stdlib"), stdlib_files()
    parts = itertools.chain.from_iterable(path.relative_to(sysconfig.get_path("stdlib")).parts for path in files)
    assert not {"test", "site-packages"} & set(parts)
    assert 5e6 < corpus.lengths["train"] < 2e7
    assert corpus.lengths["validation"] / corpus.lengths["train"] == pytest.approx(0.05 / 0.95, rel=0.02)
    tokens = corpus.tokens("validation")
    documents = np.split(tokens, np.flatnonzero(tokens == 256) + 1)[:-1]
    assert {document[:-1].astype("u1").tobytes() for document in documents} <= {path.read_bytes() for path in files}


def test_a_lone_text_file_holds_out_its_end(tmp_path):
    (tmp_path / "book.txt").write_text("a" * 950 + "b" * 50)
    corpus = open_corpus(str(tmp_path / "book.txt"))
    assert corpus.tokens("validation").tolist() == [ord("b")] * 50 + [256]


@pytest.mark.parametrize(("content", "message"), [(None, "empty"), (b" \n", "empty"), (b"a\0b", "binary")])
def test_a_corpus_without_text_is_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "file.txt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        open_corpus(str(tmp_path))


def test_a_truncated_store_is_refused(tmp_path):
    counting_store(tmp_path)
    (tmp_path / "train.bin").write_bytes((tmp_path / "train.bin").read_bytes()[:-2])
    with pytest.raises(UserError, match="truncated"):
        open_corpus(str(tmp_path))
