"""No run is scored on text that it, or a run that it continues, is known to have trained on."""

import json
import re
import shutil

import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.config import DataConfig
from attnres_jax.data import packing
from attnres_jax.data.corpus import open_corpus, open_corpus_of_run
from attnres_jax.data.prepare import prepare
from attnres_jax.training.eval_sets import check_held_out, open_eval_sets
from tests.attnres_jax.data.stores import documents, json_lines, prose, refused, write
from tests.support.helpers import SAMPLES, make_config, read_json

BOOKS = {f"{name}.txt": prose(name, 2000) for name in "abc"}
# The fingerprints that version 0.1 gave these books with their README, at a context of 16.
EARLIER = {"corpus": "38a0c236112c6c66", "eval_set": "649de1484896e71b"}
README = "About these books.\n" * 5


@pytest.fixture
def books(tmp_path):
    return write(tmp_path / "books", BOOKS | {"README.md": README})


def open_set(corpus, held):
    data = DataConfig(corpus=str(corpus), context=16, eval_corpora={"held": str(held)})
    return open_eval_sets(data, open_corpus(data.corpus))["held"]


@pytest.mark.parametrize("is_prepared", [False, True])
@pytest.mark.parametrize("held", ["books", "books/*.txt", "books/b.txt", "mixed", "store"])
def test_training_files_are_refused_under_any_name(tmp_path, books, held, is_prepared):
    write(tmp_path / "mixed", {"copy.txt": BOOKS["a.txt"], "new.txt": prose("new", 50_000)})
    prepare([books], tmp_path / "store", validation_share=0.3)
    corpus = prepare([books], tmp_path / "own").folder if is_prepared else books
    with pytest.raises(UserError, match=r"data\.eval_corpora\.held: .* holds text that the run trains on"):
        open_set(corpus, tmp_path / held)


def test_training_documents_are_refused_in_another_format(tmp_path):
    write(tmp_path, {"own/train.txt": BOOKS["a.txt"], "own/val.txt": BOOKS["b.txt"]})
    write(tmp_path, {"a.jsonl": json_lines([BOOKS["a.txt"]])})
    with refused("trains on: 1 of 1 documents"):
        open_set(tmp_path / "own", tmp_path / "a.jsonl")


def test_held_out_files_beside_the_training_files_are_scored(tmp_path):
    write(tmp_path, {f"{split}.txt": prose(split, 500) for split in ("train", "val", "test")})
    assert documents(open_set(tmp_path, tmp_path / "test.txt").store, "validation") == [prose("test", 500)]


def check(corpus, parent=None):
    settings = {"data.corpus": str(corpus), "data.context": 16, "train.init_from": parent and str(parent)}
    check_held_out(make_config(settings), open_corpus.__wrapped__(str(corpus)))


def test_identical_splits_are_refused(tmp_path):
    with refused("are identical"):
        check(write(tmp_path, dict.fromkeys(["train.txt", "val.txt"], BOOKS["a.txt"])))


def stored_run(folder, corpus, fingerprints):
    (sample,) = SAMPLES.glob("study/runs/long-prenorm-*")
    result = read_json(sample / "result.json")
    result["config"]["data"] = {"corpus": str(corpus), "context": 16}
    result["fingerprints"] |= fingerprints
    return write(folder, {"result.json": json.dumps(result)})


def test_a_run_from_before_the_rule_is_evaluated_on_its_own_split(books):
    data = DataConfig(corpus=str(books), context=16)
    assert documents(open_corpus_of_run(data, EARLIER), "validation") == [README]
    assert open_corpus_of_run(data, {"eval_set": "of another text"}) is None


def test_a_run_from_before_the_rule_is_continued_only_on_its_own_split(tmp_path, books):
    parent = stored_run(tmp_path / "parent", "where the books were then", EARLIER)
    with refused("another split") as refusal:
        check(books, parent)
    earlier = re.search(r"a copy of (.*)\.$", str(refusal.value)).group(1)
    copy = shutil.copytree(earlier, tmp_path / "copy")
    check(copy, parent)
    assert documents(open_corpus(str(copy)), "validation") == [README]


def test_a_run_is_not_continued_on_its_corpus_once_that_is_split_anew(tmp_path, books):
    fingerprints = packing.fingerprints(open_corpus(str(books)), DataConfig(context=16))
    parent = stored_run(tmp_path / "parent", books, fingerprints)
    check(books, parent)
    write(books, {"0.txt": prose("more", 3000)})
    with refused("another split"):
        check(books, parent)
