import bz2
import gzip
import json
import lzma
import os
import re

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.data import building as prepare
from attnres_jax.data.corpus import open_corpus
from attnres_jax.data.sources import list_files
from attnres_jax.data.tokenizers import ByteTokenizer, load_tokenizer
from tests.support.helpers import attnres

DOCUMENTS = [f"Document {number}, with \u00e9 and a\nsecond line." for number in range(200)]
LINES = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in DOCUMENTS).encode()


def make(sources, folder, report=lambda *_: None, share=0.2):
    return prepare.prepare(list_files([*map(str, sources)]), folder, ByteTokenizer(), "text", share, report)


def documents(store, split):
    tokens = store.tokens(split)
    return [
        part[:-1].astype("u1").tobytes().decode() for part in np.split(tokens, np.flatnonzero(tokens == 256) + 1)[:-1]
    ]


def assert_holds_the_documents(store):
    assert sorted(documents(store, "train") + documents(store, "validation")) == sorted(DOCUMENTS)
    assert 20 < len(documents(store, "validation")) < 60


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n\r\n")),
        ("a.JSONL", LINES.decode().encode("utf-16")),
        ("c4-train.00000-of-01024.json.gz", gzip.compress(LINES)),
        ("a.jsonl.bz2", bz2.compress(LINES)),
        ("a.jsonl.xz", lzma.compress(LINES)),
        ("a.jsonl.zst", pyarrow.compress(LINES, "zstd", asbytes=True)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_json_lines_in_any_wrapping(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert_holds_the_documents(make([tmp_path / name], tmp_path / "store"))


def test_parquet_and_a_folder_of_text(tmp_path):
    (folder := tmp_path / "in").mkdir()
    pyarrow.parquet.write_table(pyarrow.table({"text": DOCUMENTS[:150]}), folder / "a.parquet", row_group_size=40)
    for number, text in enumerate(DOCUMENTS[150:]):
        (folder / f"{number}.txt").write_text(text)
    (folder / ".DS_Store").write_bytes(b"\0")
    assert_holds_the_documents(make([folder], tmp_path / "store"))


@pytest.mark.slow
@pytest.mark.parametrize("file_format", ["array_record", "tfrecord"])
def test_a_tfds_dataset_built_here(tmp_path, monkeypatch, file_format):
    import tensorflow_datasets as tfds
    from array_record.python.array_record_module import ArrayRecordReader
    from tensorflow_datasets.core import visibility
    from tensorflow_datasets.core.utils import gcs_utils

    # These keep TFDS off the network.
    visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])
    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", True)

    class Notes(tfds.core.GeneratorBasedBuilder):
        name = f"notes_{file_format}"
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict({"text": tfds.features.Text()})
            )

        def _split_generators(self, manager):
            return {"train": self._generate_examples(DOCUMENTS), "test": self._generate_examples(["a", "b"])}

        def _generate_examples(self, texts):
            return enumerate({"text": text} for text in texts)

    config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=2)
    Notes(data_dir=tmp_path, file_format="array_record").download_and_prepare(download_config=config)
    for shard in list(tmp_path.glob("*/1.0.0/*-train.*")) if file_format == "tfrecord" else ():
        # Only TensorFlow writes TFRecord: a length, its checksum, the record, its checksum.
        examples = ArrayRecordReader(str(shard)).read_all()
        shard.write_bytes(b"".join(len(one).to_bytes(8, "little") + bytes(4) + one + bytes(4) for one in examples))
        shard.rename(shard.with_name(shard.name.replace(".array_record", ".tfrecord")))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    assert_holds_the_documents(make([f"tfds:{Notes.name}"], tmp_path / "store"))
    next(tmp_path.glob("*/1.0.0/*-train.*")).unlink()
    with pytest.raises(UserError, match="only 1 of the shards"):
        list_files([f"tfds:{Notes.name}"])


def test_copies_of_a_document_stay_on_one_side(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(LINES * 3)
    store = make([tmp_path / "a.jsonl"], tmp_path / "store")
    assert not set(documents(store, "train")) & set(documents(store, "validation"))


def test_a_long_text_file_is_cut_without_losing_a_byte(tmp_path):
    text = "".join(f"line {number}\n" for number in range(200_000)) + "\u00e9" * 600_000
    (tmp_path / "a.txt").write_text(text)
    store = make([tmp_path / "a.txt"], tmp_path / "store", share=0.5)
    pieces = documents(store, "train") + documents(store, "validation")
    assert max(map(len, pieces)) < 2**19
    assert sorted("".join(pieces)) == sorted(text)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + b'{"text": "cut', "a.jsonl, line 201: not valid JSON"),
        ("a.jsonl", b'{"body": "x"}', "line 1: there is no field 'text'. It has: body"),
        ("a.jsonl", b'\n{"text": null}', "line 2: 'text' should be text"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\xe9"}', "line 2: the text is not valid UTF-8"),
        ("a.txt", b"one\ntwo \xe9\nthree", "line 2: the text is not valid UTF-8"),
        ("a.jsonl.gz", gzip.compress(LINES)[:-30], "a.jsonl.gz cannot be read after"),
        ("a.parquet", b"nothing", "a.parquet cannot be read"),
        ("a.txt", b"", "empty"),
        ("a.txt", b"one document", "No document fell into"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_reported_with_its_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=re.escape(message)):
        make([tmp_path / name], tmp_path / "store")
    assert not (tmp_path / "store/store.json").exists()


@pytest.mark.parametrize("edit", [False, True])
@pytest.mark.parametrize("stop_after", [2, 9, 12])
def test_resumes_to_the_same_store_even_if_the_unfinished_file_was_mended(tmp_path, monkeypatch, stop_after, edit):
    monkeypatch.setattr(prepare, "BATCH_BYTES", 1000)
    monkeypatch.setattr(prepare, "SAVE_EVERY_BYTES", 2000)
    files, calls = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"], []
    for file in files:
        file.write_bytes(LINES.replace(b"Document", file.name.encode()))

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
    assert edit or len(resumed) < len(whole)
    with pytest.raises(UserError, match="other files or settings"):
        make(files, tmp_path / "store", share=0.3)


def test_flat_token_files_are_used_as_they_are(tmp_path):
    np.arange(100, dtype="<u4").tofile(tmp_path / "t.bin")
    np.arange(50, dtype="<u4").tofile(tmp_path / "v.bin")
    command = ["prepare", "t.bin", "v.bin", "--out", "store", "--dtype", "uint32", "--vocab-size"]
    assert "token 99, beyond" in attnres(*command, 99, cwd=tmp_path, expect=2).stderr
    attnres(*command, 100, cwd=tmp_path)
    assert open_corpus(str(tmp_path / "store")).tokens("train").tolist() == list(range(100))
    assert os.path.samefile(tmp_path / "store/train.bin", tmp_path / "t.bin")


@pytest.mark.slow
def test_gpt2_by_name_and_a_spelled_out_special_token():
    """Downloads the tokenizer from the Hugging Face hub."""
    tokenizer = load_tokenizer("openai-community/gpt2")
    hello, literal = tokenizer.encode([b"Hello world", b"a<|endoftext|>b"])
    assert hello.tolist() == [15496, 995, 50256]
    assert literal.tolist().index(50256) == len(literal) - 1
    assert (tokenizer.vocabulary.size, hello.dtype) == (50257, np.uint16)
