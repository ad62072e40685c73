"""Sweeps that need no worker, on a copy of the stored study. The others are in end_to_end/test_sweep_command.py."""

import contextlib
import dataclasses
import json

import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.records.outputs import write_outputs
from attnres_jax.records.run import RunRecord
from sweeps.folders import run_files
from sweeps.folders.resuming import enter_folder
from sweeps.folders.study_state import StudyState
from sweeps.planning.layering import read_document
from sweeps.planning.study import load_study
from sweeps.process.stop_request import StopRequest
from sweeps.running.driver import Driver
from sweeps.running.sweep import conclude, sweep
from tests.support.helpers import SAMPLES, read_json


def study(*assignments):
    return load_study(read_document(str(SAMPLES / "study.yaml"), ["studies"]), assignments)


def test_a_finished_study_gets_the_manifest_that_the_release_wrote(sample_study, capsys):
    (sample_study / "study.json").write_text(json.dumps(read_json(sample_study / "study.json") | {"runs": []}))
    Driver(StudyState(study(), sample_study), StopRequest()).sweep()
    assert "6 of 6 runs are already done." in capsys.readouterr().err
    released = read_json(SAMPLES / "study/study.json")
    written = read_json(sample_study / "study.json")
    # As text, 1 and 1.0 differ. Later versions may add keys, to the study and to each run.
    written["runs"] = [{key: run[key] for key in released["runs"][0]} for run in written["runs"]]
    assert json.dumps({key: written[key] for key in released}) == json.dumps(released)


def test_another_studys_folder_is_refused(sample_study):
    with pytest.raises(UserError, match="holds the study 'sample'"):
        sweep(study("name=other"), sample_study)


@pytest.mark.parametrize(
    ("out", "message"), [(".", "holds something else"), ("notes", "is a file"), ("notes/x", "Cannot write")]
)
def test_a_folder_that_is_not_ours_is_refused_and_untouched(tmp_path, out, message):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(UserError, match=message):
        sweep(study(), tmp_path / out)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("notes", "mine")]


def test_a_study_that_allows_no_fit_keeps_no_earlier_report(sample_study):
    write_outputs(sample_study / "report", {"index.html": b"of the whole study"})
    (sample_study / "report/notes.md").write_text("mine")
    for result in sample_study.glob("runs/*/result.json"):
        result.unlink()
    assert conclude(StudyState(study(), sample_study)).result is None
    assert [path.name for path in sample_study.glob("report/[!.]*")] == ["notes.md"]


def test_a_worker_takes_a_run_as_the_driver_announced_it(planned_run, tmp_path):
    folder = tmp_path / "run"
    run_files.announce(dataclasses.replace(planned_run, horizon=90), folder)
    written = (folder / "run.json").stat()
    run = run_files.plan_announced_run(RunRecord.read(folder), folder)
    with contextlib.ExitStack() as held:
        enter_folder(run, folder, held, reservation="its driver's")
    assert (folder / "run.json").stat().st_mtime_ns == written.st_mtime_ns
    assert run_files.write_failure(run, folder, "out of luck").horizon == 90
