import bz2
import gzip
import lzma
import re
import sys

import pyarrow
import pyarrow.parquet
import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.data.sources import list_files, read_documents
from tests.attnres_jax.data.stores import DOCUMENTS, LINES, assert_holds_the_documents, documents, make

ZSTD = pyarrow.compress(LINES, "zstd", asbytes=True)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n\r\n")),
        ("a.JSONL", LINES.decode().encode("utf-16")),
        ("c4-train.00000-of-01024.json.gz", gzip.compress(LINES)),
        ("a.jsonl.bz2", bz2.compress(LINES)),
        ("a.jsonl.xz", lzma.compress(LINES)),
        ("a.jsonl.zst", ZSTD),
        ("a.jsonl.ZSTD", ZSTD),
        ("a.ndjson.gz", gzip.compress(LINES.decode().encode("utf-16"))),
        ("two members.jsonl.gz", gzip.compress(LINES[:999]) + gzip.compress(LINES[999:])),
        ("not a::url [1]*.jsonl", LINES),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_json_lines_in_any_wrapping(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert_holds_the_documents(make([tmp_path / name], tmp_path / "store"))


def test_parquet_and_a_folder_of_text(tmp_path):
    folder = tmp_path / "in"
    folder.mkdir()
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_text_gives_the_same_bytes_however_it_was_saved(tmp_path, encoding, line_end):
    text = "caf\u00e9\n\U0001f600 \u2028 \ufeff\n\nend"
    mark = "\ufeff" if "16" in encoding else ""
    (tmp_path / "a.txt").write_bytes((mark + text.replace("\n", line_end)).encode(encoding))
    assert list(read_documents(tmp_path / "a.txt", "text")) == [text.encode()]


def test_a_missing_zstd_library_is_named_with_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "backports.zstd", None)
    monkeypatch.setitem(sys.modules, "compression.zstd", None)
    (tmp_path / "a.jsonl.zst").write_bytes(ZSTD)
    with pytest.raises(UserError, match=re.escape("pip install '.[data]'")):
        list(read_documents(tmp_path / "a.jsonl.zst", "text"))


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
        ("a.txt.gz", gzip.compress(b"fine\n" * 9999 + "\u00e9".encode("cp1252")), "line 10000: the text is not valid"),
        ("a.bin", b"A\0B\0C\0", "line 1: this is not text. For a file of tokens"),
        ("a.bin", b"A\0", "line 1: this is not text"),
        ("a.jsonl", b'["text"]', "line 1: there is no field 'text'."),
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
