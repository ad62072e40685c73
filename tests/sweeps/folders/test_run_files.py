import json

import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.records.run import Measurements, RunRecord
from sweeps.folders import run_files
from tests.support.helpers import read_json

MEASURED = ("status", "val_loss", "steps_done", "resumed_from_step", "mesh", "hosts", "device", "seconds", "clock")
ADDED_SINCE_THE_RELEASE = {"held_out_tokens", "held_out_share", "checksum", "mixing_count", "open_settings"}


def lasting_text(record):
    """All but the time, the versions, and `config`, which gains a key with each new setting."""
    released = {key: value for key, value in record.items() if key not in ADDED_SINCE_THE_RELEASE}
    return json.dumps(released | dict.fromkeys(["ended", "versions", "config"]), sort_keys=True)


def test_a_run_and_its_result_are_written_as_the_release_wrote_them(planned_run, sample_run, tmp_path):
    stored = read_json(sample_run / "result.json")
    run_files.announce(planned_run, tmp_path)
    run_files.write_result(planned_run, tmp_path, Measurements(**{key: stored[key] for key in MEASURED}))
    assert lasting_text(read_json(tmp_path / "result.json")) == lasting_text(stored)
    assert lasting_text(read_json(tmp_path / "run.json")) == lasting_text(read_json(sample_run / "run.json"))
    assert list(read_json(tmp_path / "result.json")["versions"]) == list(stored["versions"])


def test_a_failure_has_the_released_keys(planned_run, sample_run):
    finished = read_json(sample_run / "result.json")
    run_files.write_failure(planned_run, sample_run, "out of luck")
    failed = read_json(sample_run / "result.json")
    unmeasured = {"val_loss": None, "seconds": None, "resumed_from_step": 0, "mesh": {}}
    expected = {"status": "failed", "error": "out of luck", **unmeasured}
    assert {key: failed.pop(key) for key in expected} == expected
    assert failed.keys() - ADDED_SINCE_THE_RELEASE == finished.keys() - set(MEASURED)


def test_a_worker_is_told_which_file_is_missing_or_wrong(sample_run, tmp_path):
    with pytest.raises(UserError, match=r"has no run\.json"):
        run_files.read_announcement(tmp_path)
    record = RunRecord.read(sample_run).model_copy(update={"config": {}})
    with pytest.raises(UserError, match=r"run\.json: the key 'model' is missing"):
        run_files.plan_announced_run(record, sample_run)
