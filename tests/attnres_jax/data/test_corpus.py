import itertools
import sysconfig

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attnres_jax.base.errors import UserError
from attnres_jax.data.corpus import open_corpus, split_documents, stdlib_files
from tests.attnres_jax.data.stores import counting_store


@given(st.lists(st.binary(min_size=1, max_size=30), min_size=2, max_size=40, unique=True), st.randoms())
def test_no_document_is_on_both_sides_and_order_does_not_matter(documents, random):
    splits = split_documents(documents + documents[:2])
    assert splits["train"] and splits["validation"]
    assert sorted(splits["train"] + splits["validation"]) == sorted(documents)
    assert split_documents(random.sample(documents, len(documents))) == splits


def test_the_built_in_corpus_is_whole_files_of_the_standard_library():
    corpus, files = open_corpus("stdlib"), stdlib_files()
    parts = itertools.chain.from_iterable(path.relative_to(sysconfig.get_path("stdlib")).parts for path in files)
    assert not {"test", "site-packages"} & set(parts)
    assert 5e6 < corpus.lengths["train"] < 2e7
    assert corpus.lengths["validation"] / corpus.lengths["train"] == pytest.approx(0.05 / 0.95, rel=0.02)
    tokens = corpus.tokens("validation")
    documents = np.split(tokens, np.flatnonzero(tokens == 256) + 1)[:-1]
    assert {document[:-1].astype("u1").tobytes() for document in documents} <= {path.read_bytes() for path in files}


def test_a_lone_text_file_holds_out_its_end(tmp_path):
    (tmp_path / "book.txt").write_text("a" * 950 + "b" * 50)
    corpus = open_corpus(str(tmp_path / "book.txt"))
    assert corpus.tokens("validation").tolist() == [ord("b")] * 50 + [256]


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
