"""Small stores and corpora for the tests of this folder."""

import gzip
import json
import re

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.data.sources.corpus_files import SourceOptions, select
from attnres_jax.data.store import TokenStore, write_manifest
from attnres_jax.data.tokenizers import ByteTokenizer
from attnres_jax.data.tokenizing import tokenize_files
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
    selection = select([str(source) for source in sources], SourceOptions())
    return tokenize_files(selection, folder, ByteTokenizer(), "text", share, report)


def write(folder, files):
    """Writes files by their names below `folder`, which it returns."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def prose(label, length):
    """Lines of uneven length that all differ, each of which says where it is from."""
    lines = (f"{label} line {number} {'word ' * (number * 7 % 11)}\n" for number in range(length // 20 + 1))
    return "".join(lines)[:length]


def texts(label, count=60):
    return [f"{label} document {number}." for number in range(count)]


def json_lines(values):
    return "".join(json.dumps({"text": value}) + "\n" for value in values).encode()


def packed_json_lines(values):
    return gzip.compress(json_lines(values))


def parquet(values):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table({"id": range(len(values)), "text": values}), sink, row_group_size=40)
    return sink.getvalue().to_pybytes()


def arrow(values, new_writer=pyarrow.ipc.new_stream):
    sink = pyarrow.BufferOutputStream()
    table = pyarrow.table({"id": range(len(values)), "text": values})
    with new_writer(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=40)
    return sink.getvalue().to_pybytes()


def flip_bit(path, position, bit=0):
    content = bytearray(path.read_bytes())
    content[position] ^= 1 << bit
    path.write_bytes(content)


def refused(message):
    return pytest.raises(UserError, match=re.escape(message))


def documents(store, split):
    """The texts in a store of bytes, without their separators."""
    tokens = store.tokens(split)
    parts = np.split(tokens, np.flatnonzero(tokens == 256) + 1)[:-1]
    return [part[:-1].astype("u1").tobytes().decode() for part in parts]


def assert_holds_the_documents(store):
    assert sorted(documents(store, "train") + documents(store, "validation")) == sorted(DOCUMENTS)
    assert 20 < len(documents(store, "validation")) < 60
