import hashlib
import json
import os

import numpy as np
import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.data import tokenizing
from attnres_jax.data.preparation import Preparation
from attnres_jax.data.prepare import prepare
from tests.attnres_jax.data.stores import (
    DOCUMENTS,
    LINES,
    assert_holds_the_documents,
    documents,
    flip_bit,
    make,
    refused,
)


def test_copies_of_a_document_stay_on_one_side(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(LINES * 3)
    store = make([tmp_path / "a.jsonl"], tmp_path / "store")
    assert not set(documents(store, "train")) & set(documents(store, "validation"))


@pytest.mark.parametrize("edit", [False, True])
@pytest.mark.parametrize("stop_after", [3, 8, 9, 12])
def test_resumes_to_the_same_store_even_if_the_unfinished_file_was_mended(tmp_path, monkeypatch, stop_after, edit):
    monkeypatch.setattr(tokenizing, "BATCH_BYTES", 1000)
    monkeypatch.setattr(tokenizing, "SAVE_EVERY_BYTES", 2000)
    files, calls = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"], []
    for file in files:
        file.write_bytes(LINES.replace(b"Document", file.name.encode()) + b'{"text": null}\n')

    def interrupt(index, tokens):
        calls.append(index)
        if len(calls) == stop_after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        make(files, tmp_path / "store", interrupt)
    if edit:
        files[calls[-1]].write_bytes(LINES)
    resumed, whole = [], []
    store = make(files, tmp_path / "store", lambda *seen: resumed.append(seen))
    assert store.digests == make(files, tmp_path / "whole", lambda *seen: whole.append(seen)).digests
    assert Preparation.read(tmp_path / "store").tally == Preparation.read(tmp_path / "whole").tally
    assert edit or len(resumed) < len(whole)
    with pytest.raises(UserError, match="other files or settings"):
        make(files, tmp_path / "store", share=0.3)


def test_damage_from_before_a_resumption_does_not_end_up_in_the_store(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizing, "BATCH_BYTES", 1000)
    monkeypatch.setattr(tokenizing, "SAVE_EVERY_BYTES", 1000)
    (tmp_path / "a.jsonl").write_bytes(LINES)

    def interrupt(index, tokens):
        if tokens > 4000:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        make([tmp_path / "a.jsonl"], tmp_path / "store", interrupt)
    flip_bit(tmp_path / "store/train.bin", 10)
    assert_holds_the_documents(make([tmp_path / "a.jsonl"], tmp_path / "store"))


def test_two_preparations_cannot_write_one_folder(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(LINES)

    def start_another(index, tokens):
        with refused("Another `attnres prepare` is writing"):
            make([tmp_path / "a.jsonl"], tmp_path / "store")

    assert_holds_the_documents(make([tmp_path / "a.jsonl"], tmp_path / "store", start_another))


def test_a_preparation_that_the_first_release_left_half_done_goes_on(tmp_path):
    """Its record counts three documents. They differ from the file's, so that reading them anew would show."""
    source = tmp_path / "a.jsonl"
    source.write_bytes(LINES)
    folder = tmp_path / "store"
    folder.mkdir()
    np.array([*b"x", 256, *b"y", 256, *b"unsaved"], "<u2").tofile(folder / "train.bin")
    np.array([*b"z", 256], "<u2").tofile(folder / "validation.bin")
    stored = {
        "format": 1,
        "recipe": {
            "tokenizer": hashlib.sha256(b"bytes+separator").hexdigest(),
            "field": "text",
            "validation_share": 0.2,
        },
        "files": [[str(source), len(LINES), source.stat().st_mtime_ns]],
        "file": 0,
        "documents": 3,
        "bytes": {"train": 8, "validation": 4},
        "file_start": {"train": 0, "validation": 0},
    }
    (folder / "prepare.json").write_text(json.dumps(stored))

    store = make([source], folder)
    assert sorted(documents(store, "train") + documents(store, "validation")) == sorted([*"xyz", *DOCUMENTS[3:]])


def test_a_damaged_record_is_reported(tmp_path):
    (tmp_path / "prepare.json").write_text('{"format": 1}')
    with pytest.raises(UserError, match="damaged"):
        Preparation.read(tmp_path)


def test_a_file_name_need_not_be_utf_8(tmp_path):
    source = tmp_path / os.fsdecode(b"caf\xe9.jsonl")
    try:
        source.write_bytes(LINES)
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    first = make([source], tmp_path / "store")
    assert make([source], tmp_path / "store") == first


def test_links_that_an_interrupted_attempt_left_are_not_written_through(tmp_path):
    tokens = np.arange(100, dtype="<u2")
    tokens.tofile(tmp_path / "t.bin")
    tokens.tofile(tmp_path / "v.bin")
    prepare([tmp_path / "t.bin", tmp_path / "v.bin"], tmp_path / "store", dtype="uint16", tokenizer="bytes")
    (tmp_path / "store/store.json").unlink()  # As if it had been stopped while it hashed the files.

    (tmp_path / "a.jsonl").write_bytes(LINES)
    assert_holds_the_documents(make([tmp_path / "a.jsonl"], tmp_path / "store"))
    assert (tmp_path / "t.bin").read_bytes() == tokens.tobytes()
