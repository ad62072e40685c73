"""Folders as people have them. Each file's documents carry its name, so a split shows which files went into it."""

import json
import re
from pathlib import PurePath

import pytest

from attnres_jax.data.prepare import prepare
from attnres_jax.data.sources.corpus_files import SourceOptions, select, split_named
from tests.attnres_jax.data.stores import (
    arrow,
    documents,
    json_lines,
    packed_json_lines,
    parquet,
    refused,
    texts,
    write,
)

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 2152819114\n"
BESIDE = {
    "README.md": "# A dataset\n" * 500,
    "LICENSE": "Free.",
    "dataset_info.json": json.dumps({"description": "A dataset"}, indent=2),
    "logo.png": b"\x89PNG\r\n\x1a\n\0\0",
    "download.py": "print('downloading')\n" * 500,
    "_SUCCESS": "",
    ".gitattributes": "*.parquet filter=lfs",
    ".cache/huggingface/download/a.metadata": "abc",
}
WRITERS = {".parquet": parquet, ".arrow": arrow, ".gz": packed_json_lines, ".jsonl": json_lines}


def dataset(folder, names, beside=None):
    files = {name: WRITERS.get(PurePath(name).suffix, "\n".join)(texts(f"{name}:")) for name in names}
    return write(folder / "in", files | (beside or {}))


def files_in(store, split):
    return sorted({text.partition(":")[0] for text in documents(store, split)})


@pytest.mark.parametrize(
    ("train", "validation", "unused"),
    [
        (["train.jsonl"], ["validation.jsonl"], ["test.jsonl"]),
        (["train.jsonl"], ["test.jsonl"], []),
        (
            ["en/c4-train.00000-of-00002.json.gz", "en/c4-train.00001-of-00002.json.gz"],
            ["en/c4-validation.00000-of-00001.json.gz"],
            [],
        ),
        (["train/00.jsonl", "train/01.jsonl"], ["val.jsonl"], ["test.jsonl"]),
        (["data/train-00000-of-00001.parquet"], ["data/validation-00000-of-00001.parquet"], ["data/test-0.parquet"]),
        (["split=train/part-0.parquet"], ["split=test/part-0.parquet"], []),
        (["wikitext-train.arrow"], ["wikitext-validation.arrow"], ["wikitext-test.arrow", "cache-9f3a.arrow"]),
        (["wiki.train.tokens"], ["wiki.valid.tokens"], ["wiki.test.tokens"]),
        (["ptb.train.txt"], ["ptb.valid.txt"], ["ptb.test.txt"]),
        (["TinyStoriesV2-GPT4-train.txt"], ["TinyStoriesV2-GPT4-valid.txt"], []),
        (["train/a.txt", "train/unit_test.txt"], ["test/train_robbery.txt"], []),
    ],
    ids=lambda names: names[0] if names else "",
)
def test_splits_come_from_names_whatever_lies_beside_them(tmp_path, capsys, train, validation, unused):
    beside = BESIDE | {"download.py": "print('downloading')"}
    store = prepare([dataset(tmp_path, train + validation + unused, beside)], tmp_path / "store")
    assert (files_in(store, "train"), files_in(store, "validation")) == (train, validation)
    report = capsys.readouterr().err
    assert ("test data serves for validation" in report) == ("test" in validation[0])
    assert all(name in report for name in [*unused, *beside] if not name.startswith("."))


def test_a_hugging_face_dataset_that_was_saved_to_disk(tmp_path):
    beside = {"dataset_dict.json": '{"splits": ["train", "validation", "test"]}', "train/cache-1f.arrow": arrow(["x"])}
    names = [f"{split}/data-00000-of-00001.arrow" for split in ("train", "validation", "test")]
    for split in ("train", "validation", "test"):
        beside[f"{split}/dataset_info.json"] = BESIDE["dataset_info.json"]
        beside[f"{split}/state.json"] = json.dumps({"_data_files": [{"filename": "data-00000-of-00001.arrow"}]})
    store = prepare([dataset(tmp_path, names, beside)], tmp_path / "store")
    assert [documents(store, split) for split in ("train", "validation")] == [texts(f"{name}:") for name in names[:2]]


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "txt"])
def test_shards_without_split_names_are_shared_out_and_the_rest_is_listed(tmp_path, capsys, suffix):
    names = [f"sample/10BT/{number:03}_00000.{suffix}" for number in range(12)]
    beside = BESIDE | {f"sample/10BT/012_00000.{suffix}": POINTER}
    if suffix == "txt":
        del beside["download.py"]  # Beside text, a program is text too.
    store = prepare([dataset(tmp_path, names, beside)], tmp_path / "store", validation_share=0.3)
    text = "\n".join(documents(store, "train"))
    assert sorted(set(re.findall(r"(sample/\S+):", text))) == names
    report = capsys.readouterr().err
    assert all(name in report for name in beside if not name.startswith("."))
    assert "warning: The corpus may lack data" in report


@pytest.mark.parametrize("how", ["pattern", "shell", "reversed"])
def test_the_order_of_files_decides_nothing(tmp_path, how):
    source = dataset(tmp_path, ["test/0.jsonl", "train/0.jsonl", "val/0.jsonl"])
    files = sorted(source.glob("*/*"), reverse=how == "reversed")
    store = prepare([source / "*/*.jsonl"] if how == "pattern" else files, tmp_path / "store")
    assert (files_in(store, "train"), files_in(store, "validation")) == (["train/0.jsonl"], ["val/0.jsonl"])


def test_the_folders_above_a_source_name_no_split(tmp_path):
    store = prepare([dataset(tmp_path / "test/dev", ["a.jsonl"])], tmp_path / "store", validation_share=0.3)
    assert files_in(store, "train") == ["a.jsonl"]


FINEWEB = ["data/CC-MAIN-2013-20/train-00000-of-00001.parquet", "sample/10BT/000_00000.parquet"]


@pytest.mark.parametrize(
    ("names", "flag", "options", "train"),
    [
        (FINEWEB, "--exclude", {"exclude": ["sample"]}, FINEWEB[:1]),
        (FINEWEB, "--train", {"train": ["*"]}, FINEWEB),
        (["train.jsonl", "extra.jsonl"], "--validation", {"validation": ["extra.jsonl"]}, ["train.jsonl"]),
        (["train.txt", "val.txt", "input.txt"], "--exclude", {"exclude": ["input.txt"]}, ["train.txt"]),
        (["a.jsonl", "z.jsonl", "dev.jsonl"], "--train", {"train": ["?.jsonl"]}, ["a.jsonl", "z.jsonl"]),
        (["corpus.txt", "corpus_val.txt"], "--validation", {"validation": ["*_val.txt"]}, ["corpus.txt"]),
        (["A Test of Wills.txt", "Emma.txt"], "--train", {"train": ["*"]}, ["A Test of Wills.txt", "Emma.txt"]),
        (["a.jsonl", "urls.txt"], "--exclude", {"exclude": ["urls.txt"]}, ["a.jsonl"]),
        (["train_test.jsonl"], "--train", {"train": ["train_*"]}, ["train_test.jsonl"]),
        (["test.jsonl", "val.jsonl"], "--train", {"train": ["val.jsonl"]}, ["val.jsonl"]),
        (["wiki.test.raw", "wiki.valid.raw"], "--train", {"train": ["*valid*"]}, ["wiki.valid.raw"]),
        (["a.jsonl", "a.jsonl.gz"], "--exclude", {"exclude": ["*.gz"]}, ["a.jsonl"]),
        (["a.jsonl", "a.parquet"], "--exclude", {"exclude": ["*.jsonl"]}, ["a.parquet"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_ambiguous_folder_is_refused_with_the_flag_that_settles_it(tmp_path, names, flag, options, train):
    source = dataset(tmp_path, names)
    with refused(flag):
        prepare([source], tmp_path / "store")
    assert not (tmp_path / "store").exists()
    assert [str(file.name) for file in select([str(source)], SourceOptions(**options)).files("train")] == train


def test_in_a_tree_of_programs_names_mean_no_split(tmp_path):
    names = ["model.py", "notes.txt", "test.py", "test/test_model.py", "train.py"]
    selection = select([str(dataset(tmp_path, names, {"data.zip": b"PK"}))], SourceOptions())
    assert sorted(str(file.name) for file in selection.files("train")) == names


def test_a_validation_file_may_lie_elsewhere_and_a_pattern_must_match(tmp_path):
    source = dataset(tmp_path, ["books/a.jsonl", "news/b.jsonl"])
    store = prepare([source / "books"], tmp_path / "store", validation=[source / "news/b.jsonl"])
    assert (files_in(store, "train"), files_in(store, "validation")) == (["books/a.jsonl"], ["news/b.jsonl"])
    with refused("--exclude 'boks' matches none"):
        prepare([source], tmp_path / "other", exclude=["boks"])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train.parquet": POINTER, "README.md": "About", "load.py": "pass"}, "git lfs pull"),
        ({"texts.zip": b"PK\x03\x04", "README.md": "About"}, "must be unpacked"),
        ({"texts.tar.gz": b"\x1f\x8b"}, "must be unpacked"),
        ({"a.csv": "id,body\n1,some text\n", "README.md": "About " * 99, "notes.txt": "Hi"}, "--exclude"),
        ({"a.csv": "id,body\n1,some text\n", "load.py": "pass"}, "--field"),
    ],
)
def test_metadata_is_never_the_corpus_in_place_of_unread_data(tmp_path, files, message):
    with refused(message):
        prepare([write(tmp_path / "in", files)], tmp_path / "store")


@pytest.mark.parametrize(
    ("files", "warning"),
    [
        ({"c4-train.00000-of-01024.json.gz": packed_json_lines(texts("a"))}, "only 1 of the shards"),
        ({f"{number}.txt": json_lines(texts(number)) for number in range(20)}, "looks like JSON Lines"),
    ],
)
def test_what_may_mislead_gets_a_warning(tmp_path, capsys, files, warning):
    prepare([write(tmp_path / "in", files)], tmp_path / "store", validation_share=0.3)
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("fineweb_val_000000.bin", "validation"),
        ("wikiTrain.txt", "train"),
        ("TEST2.jsonl", "test"),
        ("train_data/0.jsonl", "train"),
        ("dev-set/train.jsonl", "train"),
        ("unit_test-train.array_record-00000-of-00001", "train"),
        ("contest_restraint_valley_device.jsonl", None),
        ("train_test.csv", "several"),
    ],
)
def test_a_split_is_a_whole_word_of_a_name(name, split):
    assert split_named(PurePath(name)) == split
