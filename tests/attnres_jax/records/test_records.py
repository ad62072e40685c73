"""Typed records against the files of the first release."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnres_jax.base.errors import UserError
from attnres_jax.records.files import CHECKSUM, FORMAT, DamagedRecordError
from attnres_jax.records.metrics import METRICS, read_metrics, rewind_metrics
from attnres_jax.records.run import Result, RunRecord
from attnres_jax.records.scores import Scores
from attnres_jax.records.store import StoreManifest
from attnres_jax.records.study import StudyManifest
from tests.support.helpers import SAMPLES, read_json

(RUN,) = SAMPLES.glob("study/runs/long-block-*")
STORED = [(StoreManifest, SAMPLES / "store"), (StudyManifest, SAMPLES / "study"), (RunRecord, RUN), (Result, RUN)]
each_record = pytest.mark.parametrize(("cls", "folder"), STORED, ids=[cls.FILE for cls, _ in STORED])


def with_types(values):
    """In Python 1 == 1.0, but the two are different JSON."""
    return json.dumps(values, sort_keys=True)


@each_record
def test_a_record_writes_the_json_that_it_was_read_from(cls, folder, tmp_path):
    cls.read(folder).write(tmp_path)
    written = read_json(tmp_path / cls.FILE)
    del written[CHECKSUM]
    assert with_types(written) == with_types(read_json(folder / cls.FILE))


@each_record
@settings(max_examples=100)
@given(place=st.floats(0, 1), bit=st.integers(0, 7))
def test_a_flipped_bit_is_found_or_changes_nothing(cls, folder, tmp_path_factory, place, bit):
    whole = cls.read(folder)
    content = bytearray(json.dumps(whole.to_stored_json()).encode())
    content[int(place * (len(content) - 1))] ^= 1 << bit
    scratch = tmp_path_factory.getbasetemp()
    (scratch / cls.FILE).write_bytes(content)
    try:
        found = cls.read(scratch)
    except DamagedRecordError as error:
        assert error.path == scratch / cls.FILE
    else:
        assert [getattr(found, field) for field in cls.model_fields] == [
            getattr(whole, field) for field in cls.model_fields
        ]


def test_another_digit_of_a_loss_is_found_but_other_line_endings_do_no_harm(tmp_path):
    result = Result.read(RUN)
    result.write(tmp_path)
    text = (tmp_path / Result.FILE).read_text()
    (tmp_path / Result.FILE).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert Result.read(tmp_path) == result
    (tmp_path / Result.FILE).write_text(text.replace(repr(result.val_loss), repr(result.val_loss + 0.01)))
    with pytest.raises(DamagedRecordError, match="does not match its checksum"):
        Result.read(tmp_path)


@each_record
def test_a_key_from_a_later_version_does_no_harm(cls, folder, tmp_path):
    (tmp_path / cls.FILE).write_text(json.dumps(read_json(folder / cls.FILE) | {"added_later": [1]}))
    for field in cls.model_fields:
        assert getattr(cls.read(tmp_path), field) == getattr(cls.read(folder), field)


@each_record
def test_a_missing_or_mistyped_field_is_named_with_its_file(cls, folder, tmp_path):
    whole = read_json(folder / cls.FILE)
    path = tmp_path / cls.FILE
    for key in (name for name, field in cls.model_fields.items() if field.is_required()):
        without = {other: value for other, value in whole.items() if other != key}
        for damaged in (without, whole | {key: [[17]]}):
            path.write_text(json.dumps(damaged))
            with pytest.raises(UserError, match=re.escape(f"{path} is damaged ({key}")):
                cls.read(tmp_path)


@each_record
def test_a_newer_format_is_refused_before_its_fields_are_judged(cls, folder, tmp_path):
    (tmp_path / cls.FILE).write_text(json.dumps({"format": FORMAT + 1}))
    with pytest.raises(UserError, match="Upgrade attnres"):
        cls.read(tmp_path)


def test_a_finished_run_needs_its_loss(tmp_path):
    (tmp_path / Result.FILE).write_text(json.dumps(read_json(RUN / Result.FILE) | {"val_loss": None}))
    with pytest.raises(UserError, match="finished but has no val_loss"):
        Result.read(tmp_path)


def test_rewinding_keeps_earlier_lines_to_the_byte_and_drops_a_torn_one(tmp_path):
    lines = (RUN / METRICS).read_text().splitlines(keepends=True)
    lines.insert(1, '{"format": 1, "step": 2, "tokens": 128, "added_later": 0.5}\n')
    (tmp_path / METRICS).write_text("".join(lines) + '{"format": 1, "st')
    assert [line.step for line in read_metrics(tmp_path)] == [1, 2, 50, 90, 90, 90]
    rewind_metrics(tmp_path, 90)
    assert (tmp_path / METRICS).read_text() == "".join(lines)
    rewind_metrics(tmp_path, 50)
    assert (tmp_path / METRICS).read_text() == "".join(lines[:3])


def test_a_scores_name_tells_how_it_was_taken():
    tasks = {
        "arc": {"metrics": {"acc": 0.5, "acc_stderr": 0.1}, "num_fewshot": 0, "limit": 20},
        "gsm8k": {"metrics": {"exact_match": 0.25}, "num_fewshot": None, "limit": None},
    }
    assert Scores(bits_per_byte=1.5, tasks=tasks).by_name() == {
        "bits per byte": 1.5,
        "arc acc, num_fewshot 0, limit 20": 0.5,
        "gsm8k exact_match": 0.25,
    }
