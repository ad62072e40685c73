import os
import re

import numpy as np
import pytest
from typer.testing import CliRunner

from attnres_jax.base.errors import UserError
from attnres_jax.data.corpus import open_corpus
from attnres_jax.data.prepare import prepare
from sweeps.cli import app
from tests.attnres_jax.data.stores import (
    LINES,
    assert_holds_the_documents,
    documents,
    json_lines,
    refused,
    texts,
    write,
)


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
        ({"vocab_size": 100}, "Give --dtype uint16 or --dtype uint32"),
        ({"validation_share": 1.0}, "between 0 and 1"),
        ({"separator": "</s>", "dtype": "uint32", "tokenizer": "bytes"}, "needs a Hugging Face tokenizer"),
    ],
)
def test_options_that_do_not_fit_are_refused(tmp_path, token_files, options, message):
    with pytest.raises(UserError, match=re.escape(message)):
        prepare(token_files, tmp_path / "store", **options)


def test_the_report_says_what_was_read_skipped_and_left_out(tmp_path):
    files = {
        "train.jsonl": json_lines(["\x1b[31mred\nfirst", None, *texts("train", 3), " "]) + b'{"id": 7}\n',
        "dev.jsonl": json_lines(["held out", "train document 1.", "train document 1."]),
        "test.jsonl": json_lines(["secret"]),
        "notes.jsonl": json_lines(["mine"]),
        "README.md": "# A dataset",
    }
    source = write(tmp_path / "in", files)
    command = ["prepare", str(source), f"--out={tmp_path / 'store'}", "--exclude=notes.*"]
    done = CliRunner().invoke(app, command, catch_exceptions=False)
    assert [line for line in done.stderr.splitlines() if not line.startswith("prepare ")] == [
        "Read for training, 1 JSON Lines file: train.jsonl.",
        "Read for validation, 1 JSON Lines file: dev.jsonl.",
        "Left out (by --exclude): notes.jsonl.",
        "Left out (not a part of the data): README.md.",
        "Left out (test data): test.jsonl.",
        "Documents: 4 for training and 3 for validation.",
        "Skipped: 2 without text, 1 blank.",
        "First training document: \\x1b[31mred\\nfirst",
        "First validation document: held out",
        "warning: Identical to a training document: 2 of the 3 validation documents.",
    ]
    assert done.stdout == f"{tmp_path / 'store'}: 69 training and 45 validation tokens, vocabulary 257.\n"


def test_another_field_is_chosen_by_its_flag(tmp_path):
    source = write(tmp_path / "in", {"train.csv": "title,body\nA,one\nB,two\n", "val.csv": "title,body\nC,three\n"})
    assert documents(prepare([source], tmp_path / "store", field="body"), "train") == ["one", "two"]


def test_the_folder_of_the_sources_is_never_written(tmp_path, token_files):
    with refused("--out must not hold a source"):
        prepare([tmp_path], tmp_path, dtype="uint32", vocab_size=100)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["t.bin", "v.bin"]
