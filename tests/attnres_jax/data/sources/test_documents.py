import bz2
import csv
import gzip
import io
import json
import lzma
import re
import sys

import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attnres_jax.base.errors import UserError
from attnres_jax.data.sources import documents as reader
from attnres_jax.data.sources.documents import Skipped, read_documents
from attnres_jax.data.sources.file_formats import Format, format_of
from tests.attnres_jax.data.stores import (
    DOCUMENTS,
    LINES,
    arrow,
    assert_holds_the_documents,
    documents,
    make,
    parquet,
    refused,
    write,
)

ZSTD = pyarrow.compress(LINES, "zstd", asbytes=True)
RECORDS = [{"id": 1, "text": text} for text in DOCUMENTS]
AWKWARD = ['He said "yes", and left.', "tab\there; and there", "two\nlines", "NA", "007", " padded ", "x" * 200_000]


def read(path):
    return list(read_documents(path, format_of(path), "text"))


def table(values, **dialect):
    output = io.StringIO()
    csv.writer(output, **dialect).writerows([("id", "text"), *enumerate(values)])
    return output.getvalue().encode()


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


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(RECORDS).encode()),
        ("a.json", json.dumps(RECORDS, indent=2, ensure_ascii=False).encode("utf-16")),
        ("a.json", json.dumps(DOCUMENTS).encode()),
        ("a.json", json.dumps({"version": 1, "data": RECORDS}).encode()),
        ("a.json", json.dumps({"version": 1, "data": RECORDS}, indent=1).encode()),
        ("a.json", "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode()),
        ("a.json.gz", gzip.compress(json.dumps(RECORDS).encode())),
        ("a.csv.gz", gzip.compress(table(DOCUMENTS))),
        ("a.csv", b"\xef\xbb\xbf" + table(DOCUMENTS, delimiter=";").replace(b"text", b" Text", 1)),
        ("a.csv", b"sep=,\r\n" + table(DOCUMENTS)),
        ("a.csv", b"sep=;\r\n" + table(DOCUMENTS, delimiter=";")),
        ("a.csv", b"Our texts,\r\n,\r\nExported on Monday\r\n" + table(DOCUMENTS)),
        ("a.tsv", b"Our texts\n\n" + table(DOCUMENTS, delimiter="\t")),
        ("a.arrow", arrow(DOCUMENTS)),
        ("a.feather", arrow(DOCUMENTS, pyarrow.ipc.new_file)),
        ("a.snappy.parquet", parquet([text.encode() for text in DOCUMENTS])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_format_gives_the_texts_and_no_markup(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == [text.encode() for text in DOCUMENTS]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.json", "a.jsonl", "a.parquet", "a.feather"])
def test_what_pandas_writes_is_read_back_and_a_missing_text_is_skipped(tmp_path, name):
    frame = pandas.DataFrame({"text": [*AWKWARD, None, " "], "score": 0.5})
    writers = {
        "a.csv": frame.to_csv,
        "a.tsv": lambda path: frame.to_csv(path, sep="\t"),
        "a.json": lambda path: frame.to_json(path, orient="records"),
        "a.jsonl": lambda path: frame.to_json(path, orient="records", lines=True),
        "a.parquet": frame.to_parquet,
        "a.feather": frame.to_feather,
    }
    writers[name](tmp_path / name)
    missing = Skipped.BLANK if name.endswith("sv") else Skipped.NULL
    assert read(tmp_path / name) == [*(text.encode() for text in AWKWARD), missing, Skipped.BLANK]
    assert csv.field_size_limit() < 200_000


def test_quotes_are_text_in_a_tsv_file_that_a_script_wrote(tmp_path):
    lines = ['"Hello," she said.', '"Quoted whole."', "Plain."]
    (tmp_path / "a.tsv").write_text("text\tlabel\n" + "".join(f"{line}\t1\n" for line in lines))
    assert read(tmp_path / "a.tsv") == [line.encode() for line in lines]


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("a.jsonl", lambda values: "".join(json.dumps({"text": value}) + "\n" for value in values).encode()),
        ("a.json", lambda values: json.dumps([{"text": value} for value in values]).encode()),
        ("a.csv", table),
        ("a.parquet", parquet),
        ("a.arrow", arrow),
    ],
)
def test_the_limit_is_on_a_record_and_not_on_its_file(tmp_path, monkeypatch, name, encode):
    monkeypatch.setattr(reader, "MAX_RECORD_CHARACTERS", 1000)
    monkeypatch.setattr(reader, "_BYTES_AT_A_TIME", 50)
    (tmp_path / name).write_bytes(encode(["word\n" * 100] * 20))
    assert len(read(tmp_path / name)) == 20
    (tmp_path / name).write_bytes(encode(["short", "word\n" * 300]))
    with refused("longer than the limit of 1,000 characters"):
        read(tmp_path / name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", b'{"text": "'), ("a.json", b'[{"text": "'), ("a.csv", b"text\n")]
)
def test_a_record_of_2_gb_is_refused_without_being_read(tmp_path, name, start):
    megabyte = gzip.compress(b"a" * 2**20)
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(start) + megabyte * 2048)
    with refused("longer than the limit of 67,108,864 characters"):
        read(tmp_path / f"{name}.gz")


@given(st.text("ab\n", max_size=60), st.integers(1, 12))
def test_a_text_is_cut_at_line_ends(tmp_path_factory, text, length):
    """Lines, each of at most `length` characters, are added until a piece has at least as many."""
    expected = [""]
    file = io.StringIO(text)
    for line in iter(lambda: file.readline(length), ""):
        expected[-1] += line
        if len(expected[-1]) >= length:
            expected.append("")
    path = tmp_path_factory.getbasetemp() / "pieces.txt"
    path.write_text(text)
    pieces = [piece for piece in read_documents(path, Format.TEXT, "text", length) if isinstance(piece, bytes)]
    assert pieces == [piece.encode() for piece in expected if piece.strip()]


def test_parquet_and_a_folder_of_text(tmp_path):
    folder = tmp_path / "in"
    folder.mkdir()
    pyarrow.parquet.write_table(pyarrow.table({"text": DOCUMENTS[:150]}), folder / "a.parquet", row_group_size=40)
    write(tmp_path / "texts", {f"{number}.txt": text for number, text in enumerate(DOCUMENTS[150:])})
    (folder / ".DS_Store").write_bytes(b"\0")
    assert_holds_the_documents(make([folder, tmp_path / "texts"], tmp_path / "store"))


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
        __module__ = "__main__"  # For a builder in a package, TFDS needs a library that it does not require.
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
    for shard in list(tmp_path.glob("*/1.0.0/*.array_record-*")) if file_format == "tfrecord" else ():
        # Only TensorFlow writes TFRecord: a length, its checksum, the record, its checksum.
        examples = ArrayRecordReader(str(shard)).read_all()
        shard.write_bytes(b"".join(len(one).to_bytes(8, "little") + bytes(4) + one + bytes(4) for one in examples))
        shard.rename(shard.with_name(shard.name.replace(".array_record", ".tfrecord")))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    store = make([f"tfds:{Notes.name}"], tmp_path / "store")
    assert sorted(documents(store, "train")) == sorted(DOCUMENTS)
    assert sorted(documents(store, "validation")) == ["a", "b"]
    next(tmp_path.glob("*/1.0.0/*-train.*")).unlink()
    with pytest.raises(UserError, match="only 1 of the shards"):
        make([f"tfds:{Notes.name}"], tmp_path / "other")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_text_gives_the_same_bytes_however_it_was_saved(tmp_path, encoding, line_end):
    text = "caf\u00e9\n\U0001f600 \u2028 \ufeff\n\nend"
    mark = "\ufeff" if "16" in encoding else ""
    (tmp_path / "a.txt").write_bytes((mark + text.replace("\n", line_end)).encode(encoding))
    assert read(tmp_path / "a.txt") == [text.encode()]


def test_a_missing_zstd_library_is_named_with_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "backports.zstd", None)
    monkeypatch.setitem(sys.modules, "compression.zstd", None)
    (tmp_path / "a.jsonl.zst").write_bytes(ZSTD)
    with pytest.raises(UserError, match=re.escape("pip install '.[data]'")):
        read(tmp_path / "a.jsonl.zst")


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
        ("a.jsonl", b'{"body": "x"}', "line 1: there is no field 'text'. It has: 'body'"),
        ("a.jsonl", b'\n{"text": [1, 2]}', "line 2: 'text' should be text"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\xe9"}', "line 2: the text is not valid UTF-8"),
        ("a.txt", b"one\ntwo \xe9\nthree", "line 2: the text is not valid UTF-8"),
        ("a.txt.gz", gzip.compress(b"fine\n" * 9999 + "\u00e9".encode("cp1252")), "line 10000: the text is not valid"),
        ("a.txt", b"one\nA\0B\0C\0", "line 2: this is binary, or UTF-16 without"),
        ("a.dat", b"A\0", "for token files give --dtype"),
        ("a.csv", b"id,body\n1,x\n", "It has: 'id', 'body'. Choose one with --field"),
        ("a.csv", b"id,text\n1,fine\n2,a comma, unquoted\n", "line 3: the row has 3 cells and the header 2"),
        ("a.csv", b'id,text\n1,"cut short', "cannot be read as CSV"),
        ("a.tsv", b'text\n"two\nlines"\n"cut\nshort', "cannot be read as TSV"),
        ("a.csv", b"text,text\n1,2\n", "2 columns named 'text'"),
        ("a.csv", b"text\nfine\ncaf\xe9\n", "line 3: the text is not valid UTF-8"),
        ("a.json", b'[{"text": "a"}, {"text": "cut', "cannot be read as JSON"),
        ("a.json", b'{"text": {"0": "a", "1": "b"}}', "'text' should be text"),
        ("a.jsonl", b"[" * 100_000, "cannot be read as JSON Lines"),
        ("a.arrow", arrow(DOCUMENTS)[:-300], "a.arrow cannot be read"),
        ("a.jsonl", b'["text"]', "line 1: there is no field 'text'."),
        ("a.jsonl.gz", gzip.compress(LINES)[:-30], "a.jsonl.gz cannot be read as JSON Lines after"),
        ("a.parquet", b"nothing", "a.parquet cannot be read"),
        ("a.txt", b"", "empty"),
        ("a.jsonl", b'{"text": "one document"}\n' * 100, "too little text, without its copies"),
        ("a.csv", b"kind,body\ntext,x\ncode,y\n", "'text' is not in the first row, but in row 2"),
        ("a.csv", b"Our texts\ntext\nx\n", "delete the title rows above it"),
        ("a.csv", b"Our texts\nid,body\n1,x\n", "It has: 'id', 'body'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_reported_with_its_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=re.escape(message)):
        make([tmp_path / name], tmp_path / "store")
    assert not (tmp_path / "store/store.json").exists()
