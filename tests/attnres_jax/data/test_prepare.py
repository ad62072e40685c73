import os
import re

import numpy as np
import pytest
from typer.testing import CliRunner

from attnres_jax.base.errors import UserError
from attnres_jax.data.corpus import open_corpus
from attnres_jax.data.prepare import prepare
from sweeps.cli import app
from tests.attnres_jax.data.stores import LINES, assert_holds_the_documents


@pytest.fixture
def token_files(tmp_path):
    np.arange(100, dtype="<u4").tofile(tmp_path / "t.bin")
    np.arange(50, dtype="<u4").tofile(tmp_path / "v.bin")
    return [str(tmp_path / "t.bin"), str(tmp_path / "v.bin")]


def test_a_store_inside_its_source_folder_is_not_read_as_a_source(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(LINES)
    first = prepare([tmp_path], tmp_path / "store", validation_share=0.2)
    assert_holds_the_documents(first)
    assert prepare([tmp_path], tmp_path / "store", validation_share=0.2) == first


def test_flat_token_files_are_used_as_they_are(tmp_path, token_files):
    command = ["prepare", *token_files, f"--out={tmp_path / 'store'}", "--dtype=uint32", "--vocab-size=100"]
    for _ in range(2):
        done = CliRunner().invoke(app, command, catch_exceptions=False)
        assert "100 training and 50 validation tokens, vocabulary 100" in done.stdout
    assert open_corpus(str(tmp_path / "store")).tokens("train").tolist() == list(range(100))
    assert os.path.samefile(tmp_path / "store/train.bin", tmp_path / "t.bin")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "uint32", "vocab_size": 99}, "token 99, beyond"),
        ({"dtype": "int8", "vocab_size": 100}, "uint16 or uint32"),
        ({"dtype": "uint32"}, "either the --tokenizer"),
        ({"dtype": "uint32", "vocab_size": 100, "tokenizer": "bytes"}, "either the --tokenizer"),
        ({"vocab_size": 100}, "goes with --dtype"),
        ({"validation_share": 1.0}, "between 0 and 1"),
        ({"separator": "</s>"}, "needs a Hugging Face tokenizer"),
    ],
)
def test_options_that_do_not_fit_are_refused(tmp_path, token_files, options, message):
    with pytest.raises(UserError, match=re.escape(message)):
        prepare(token_files, tmp_path / "store", **options)
