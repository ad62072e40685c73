"""Small stores and corpora for the tests of this folder."""

import json

import numpy as np

from attnres_jax.data.building import tokenize_files
from attnres_jax.data.sources import list_files
from attnres_jax.data.store import TokenStore, write_manifest
from attnres_jax.data.tokenizers import ByteTokenizer
from attnres_jax.records.store import Vocabulary

CONTEXT = 4
DOCUMENTS = [f"Document {number}, with \u00e9 and a\nsecond line." for number in range(200)]
LINES = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in DOCUMENTS).encode()


def counting_store(folder, windows=1000, tokenizer="counting", first=0):
    """Sorted, and each token is its own position."""
    vocabulary = Vocabulary(name="counting", size=60_000, separator=0, fingerprint=tokenizer, dtype="uint16")
    folder.mkdir(exist_ok=True)
    np.arange(first, first + windows * CONTEXT + 1, dtype="<u2").tofile(folder / "train.bin")
    np.arange(50_000, 50_000 + 50 * CONTEXT + 1, dtype="<u2").tofile(folder / "validation.bin")
    write_manifest(folder, vocabulary)
    return TokenStore.open(folder)


def make(sources, folder, report=lambda *_: None, share=0.2):
    files = list_files([str(source) for source in sources])
    return tokenize_files(files, folder, ByteTokenizer(), "text", share, report)


def documents(store, split):
    """The texts in a store of bytes, without their separators."""
    tokens = store.tokens(split)
    parts = np.split(tokens, np.flatnonzero(tokens == 256) + 1)[:-1]
    return [part[:-1].astype("u1").tobytes().decode() for part in parts]


def assert_holds_the_documents(store):
    assert sorted(documents(store, "train") + documents(store, "validation")) == sorted(DOCUMENTS)
    assert 20 < len(documents(store, "validation")) < 60
