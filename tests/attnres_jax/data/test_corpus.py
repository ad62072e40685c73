import gzip
import hashlib
import itertools
import sysconfig

import numpy as np
import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.config import DataConfig
from attnres_jax.data import corpus as corpora
from attnres_jax.data import packing
from attnres_jax.data.corpus import MissingCorpusError, open_corpus, open_validation_set, stdlib_files
from attnres_jax.data.prepare import prepare
from attnres_jax.data.tokenizers import ByteTokenizer
from tests.attnres_jax.data.stores import counting_store, documents, json_lines, parquet, refused, texts, write


def test_the_built_in_corpus_is_whole_files_of_the_standard_library():
    corpus, files = open_corpus("stdlib"), stdlib_files()
    parts = itertools.chain.from_iterable(path.relative_to(sysconfig.get_path("stdlib")).parts for path in files)
    assert not {"test", "site-packages"} & set(parts)
    assert 5e6 < corpus.lengths["train"] < 2e7
    assert corpus.lengths["validation"] / corpus.lengths["train"] == pytest.approx(0.05 / 0.95, rel=0.02)
    tokens = corpus.tokens("validation")
    documents = np.split(tokens, np.flatnonzero(tokens == 256) + 1)[:-1]
    assert {document[:-1].astype("u1").tobytes() for document in documents} <= {path.read_bytes() for path in files}


def test_a_lone_text_is_trained_on_whatever_it_is_called(tmp_path):
    (tmp_path / "test.txt").write_text("a" * 1000)
    corpus = open_corpus(str(tmp_path / "test.txt"))
    assert documents(corpus, "validation") == ["a" * 50]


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


def test_the_built_in_corpus_keeps_its_rule():
    """In the order of their hashes, each document is held out if it still fits into 5% of the 100 bytes."""
    a, b, c, d = b"a", b"bbbbb", b"c", b"d" * 93
    order = sorted([a, b, c, d], key=lambda text: hashlib.sha256(text).digest())
    splits = corpora.split_whole_documents([a, b, c, d, a])
    assert order.index(b) > min(order.index(a), order.index(c))
    assert splits == {"train": [t for t in order if t in (b, d)], "validation": [t for t in order if t in (a, c)]}


@pytest.mark.parametrize(
    "files",
    [
        {"a.jsonl": json_lines([*texts("a"), None])},
        {"a.csv": "id,text\r\n" + "".join(f"1,{text}\r\n" for text in texts("a"))},
        {"a.parquet": parquet(texts("a")), "README.md": "About"},
        {f"{number}.txt": f"\ufeffline {number}\r\nend\r\n" for number in range(30)},
        {"long.txt": "a line\n" * 50_000, "short.txt": "short", "README.md": "About"},
    ],
    ids=lambda files: next(iter(files)),
)
def test_a_corpus_is_read_and_split_as_prepare_does_it(tmp_path, files):
    source = write(tmp_path / "in", files)
    stores = [open_corpus(str(source)), prepare([source], tmp_path / "store", validation_share=0.05)]
    assert stores[0].digests == stores[1].digests
    assert not any(set(text) & set('\r\ufeff{,"') for text in documents(stores[0], "train"))


def test_a_corpus_with_named_splits_has_the_fingerprint_of_its_store(tmp_path):
    source = write(tmp_path / "in", {f"wiki.{split}.raw": f"Text for {split}." for split in ("train", "valid", "test")})
    corpus = open_corpus(str(source))
    assert corpus.digests == prepare([source], tmp_path / "store").digests
    assert documents(corpus, "train") == ["Text for train."]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "caf\u00e9".encode("latin-1")}, "a.txt, line 1: the text is not valid UTF-8"),
        ({"a.jsonl": '{"body": "x"}'}, "--exclude. That takes `attnres prepare`"),
        ({"test.jsonl": json_lines(texts("test"))}, "nothing to train on"),
        ({"x_train.bin": bytes(8), "x_val.bin": bytes(8)}, "Make a store of them with `attnres prepare`"),
        ({"train.bin": bytes(8), "val.bin": bytes(8)}, "become a store by `attnres prepare"),
        ({"a.txt.gz": gzip.compress(b"a" * 2000)}, "Use `attnres prepare`"),
    ],
)
def test_what_needs_options_or_is_too_large_is_sent_to_prepare(tmp_path, monkeypatch, files, message):
    monkeypatch.setattr(corpora, "MAX_TEXT_BYTES", 1999)
    with refused(message):
        open_corpus(str(write(tmp_path, files)))


def test_a_further_validation_set_is_taken_whole_and_counts_its_bytes(tmp_path):
    write(tmp_path, {"a.jsonl": json_lines(["caf\u00e9", "ab", "ab", None])})
    store = open_validation_set(str(tmp_path / "a.jsonl"), ByteTokenizer.vocabulary)
    assert documents(store, "validation") == ["caf\u00e9", "ab", "ab"]
    # Of 12 tokens the first is no target, and three are separators.
    assert packing.bits_per_byte(np.log(2), store, DataConfig(context=1), ByteTokenizer()) == pytest.approx(11 / 8)


def test_of_a_folder_with_splits_the_validation_files_are_the_further_set(tmp_path):
    write(tmp_path, {f"{split}.jsonl": json_lines([split]) for split in ("train", "val", "test")})
    assert documents(open_validation_set(str(tmp_path), ByteTokenizer.vocabulary), "validation") == ["val"]
    assert documents(open_validation_set(str(tmp_path / "test.jsonl"), ByteTokenizer.vocabulary), "validation") == [
        "test"
    ]


def test_a_further_validation_set_must_exist_and_share_the_tokenizer(tmp_path):
    with pytest.raises(MissingCorpusError, match="eval_corpora"):
        open_validation_set(str(tmp_path / "nothing"), ByteTokenizer.vocabulary)
    with refused("another tokenizer"):
        open_validation_set(str(counting_store(tmp_path).folder), ByteTokenizer.vocabulary)
