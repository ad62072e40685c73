"""Validation stands for the corpus in size and in mix, and holds nothing that is trained on."""

import collections
import hashlib
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attnres_jax.data import holdout
from attnres_jax.data.corpus import open_corpus
from attnres_jax.data.holdout import Holdout
from attnres_jax.data.prepare import prepare
from tests.attnres_jax.data.stores import DOCUMENTS, LINES, documents, flip_bit, prose, write

BOOKS = {f"{name}.txt": prose(name.upper(), 110_000) for name in "abcde"}


def held_out(texts, share):
    rule = Holdout.plan(texts, share)
    return [part for text in texts for split, part in rule.divide(text) if split == "validation"]


def share_of(store):
    return store.lengths["validation"] / sum(store.lengths.values())


def mix(store, letters):
    """Each line of `prose` has its label once, which here is a capital."""
    text = "".join(documents(store, "validation"))
    counts = np.array([text.count(letter) for letter in letters])
    return counts / counts.sum()


def test_five_books_and_a_readme_give_a_twentieth_of_each_book(tmp_path):
    store = open_corpus(str(write(tmp_path, BOOKS | {"README.md": "R" * 87})))
    assert share_of(store) == pytest.approx(0.05, rel=0.05)
    assert mix(store, "ABCDER") == pytest.approx([0.2] * 5 + [0], abs=0.05)


@pytest.mark.parametrize("files", [{"a.txt": prose("A", 10**6)}, {"a.txt": "word " * 10**6}, BOOKS], ids=[1, 2, 3])
def test_a_few_long_texts_make_a_store(tmp_path, files):
    store = prepare([write(tmp_path / "in", files)], tmp_path / "store")
    assert share_of(store) == pytest.approx(0.01, rel=0.1)


@pytest.mark.parametrize("page", [1000, 5000])
def test_validation_draws_on_two_folders_by_their_sizes(tmp_path, page):
    large = write(tmp_path / "large", {f"{number}.txt": f"{number} " + prose("L", page) for number in range(70)})
    small = write(tmp_path / "small", {f"{number}.txt": f"{number} " + prose("S", page) for number in range(30)})
    store = prepare([large, small], tmp_path / "store")
    assert mix(store, "LS") == pytest.approx([0.7, 0.3], abs=0.1)


def test_short_documents_stay_whole_and_are_held_out_whatever_their_length_or_turn():
    lengths = np.random.default_rng(0).choice([20, 200], 20_000)
    texts = [f"{number % 2} {number} ".encode().ljust(length, b".") for number, length in enumerate(lengths)]
    parts = held_out(texts, 0.05)
    assert set(parts) <= set(texts)
    assert np.mean([len(part) for part in parts]) == pytest.approx(110, rel=0.1)

    in_turn = [f"{number % 2} {number:05}".encode() for number in range(20_000)]
    assert np.mean([part.startswith(b"0") for part in held_out(in_turn, 0.05)]) == pytest.approx(0.5, abs=0.1)


def test_boilerplate_does_not_fill_validation():
    texts = [f"document {number:04}".encode() for number in range(1000)]
    for place in range(0, 40):
        parts = held_out(texts[:place] + [b"Accept cookies?"] * 500 + texts[place:], 0.05)
        assert max(collections.Counter(parts).values()) == 1
        assert 48 <= len(parts) <= 52


def test_beyond_the_plan_the_share_holds_and_copies_still_follow_each_other(monkeypatch):
    monkeypatch.setattr(holdout, "PLANNED_BYTES", 10_000)
    monkeypatch.setattr(holdout, "_LONGEST_PIECE", 100)
    texts = [f"{number} {prose('A', 1000)}".encode() for number in range(1000)]
    rule = Holdout.plan(texts, 0.1)
    assert len(rule.planned) == 10
    parts = held_out(texts * 2, 0.1)
    assert sum(map(len, parts)) == pytest.approx(0.1 * 2 * sum(map(len, texts)), rel=0.1)
    assert parts[: len(parts) // 2] == parts[len(parts) // 2 :]


@given(st.lists(st.text("a \né\U0001f600", min_size=1, max_size=300), min_size=1, max_size=8), st.floats(0.01, 0.9))
def test_the_parts_are_whole_characters_and_add_up_to_the_document(texts, share):
    rule = Holdout.plan([text.encode() for text in texts], share)
    for text in texts:
        assert "".join(part.decode() for _, part in rule.divide(text.encode())) == text


def forget_the_holdout(folder):
    record = json.loads((folder / "prepare.json").read_text())
    del record["checksum"], record["holdout"]
    (folder / "prepare.json").write_text(json.dumps(record))


def test_a_store_of_documents_from_before_the_rule_is_mended_to_its_own_split(tmp_path):
    source = write(tmp_path / "in", {"a.jsonl": LINES})
    prepare([source], tmp_path / "store", validation_share=0.2)
    forget_the_holdout(tmp_path / "store")
    flip_bit(tmp_path / "store/train.bin", 10)
    store = prepare([source], tmp_path / "store", validation_share=0.2)
    drawn = [text for text in DOCUMENTS if int(hashlib.sha256(text.encode()).hexdigest()[:16], 16) < 0.2 * 2**64]
    assert documents(store, "validation") == drawn


def test_a_store_of_tokens_from_before_the_rule_is_mended_to_its_own_split(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(1000))
    prepare([tmp_path / "a.npy"], tmp_path / "store", vocab_size=1000)
    forget_the_holdout(tmp_path / "store")
    flip_bit(tmp_path / "store/train.bin", 10)
    store = prepare([tmp_path / "a.npy"], tmp_path / "store", vocab_size=1000)
    assert store.tokens("validation").tolist() == list(range(990, 1000))
