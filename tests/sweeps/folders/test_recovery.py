"""Lost and damaged records, on a copy of the stored study."""

import shutil

import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.records.run import Result, RunRecord
from attnres_jax.records.study import StudyManifest
from sweeps.folders.recovery import rebuild_announcement
from sweeps.planning.layering import read_document
from sweeps.planning.study import load_study
from sweeps.running.sweep import sweep
from tests.support.helpers import SAMPLES

DAMAGES = {"deleted": None, "cut short": b'{"format": 1, "na', "a number": b"17"}


def damage(path, content):
    path.unlink()
    if content is not None:
        path.write_bytes(content)


@pytest.fixture
def sweep_again(sample_study, monkeypatch):
    monkeypatch.setattr("analysis.Analysis.save", lambda self, folder: folder)  # Drawing takes seconds.
    study = load_study(read_document(str(SAMPLES / "study.yaml"), ["studies"]), [])
    return lambda folder=sample_study: sweep(study, folder)


@pytest.mark.parametrize("content", DAMAGES.values(), ids=DAMAGES.keys())
def test_the_manifest_and_a_runs_record_are_rebuilt(sample_study, sample_run, sweep_again, capsys, content):
    runs = [run.folder for run in StudyManifest.read(sample_study).runs]
    defining_settings = RunRecord.read(sample_run).defining_settings
    paths = [sample_study / "study.json", sample_run / "run.json"]
    for path in paths:
        damage(path, content)

    assert sweep_again().unfinished == {}
    assert [run.folder for run in StudyManifest.read(sample_study).runs] == runs
    assert RunRecord.read(sample_run).defining_settings == defining_settings
    said = capsys.readouterr().err
    for path in paths:
        assert f"{path} is " in said
        kept = [file.read_bytes() for file in path.parent.glob(f"{path.name}.damaged*")]
        assert kept == ([] if content is None else [content])


@pytest.mark.slow
def test_a_result_is_rebuilt_from_the_final_checkpoint(sample_run, sweep_again):
    loss = Result.read(sample_run).val_loss
    damage(sample_run / "result.json", b"{}")
    damage(sample_run / "run.json", None)
    assert sweep_again().unfinished == {}
    rebuilt = Result.read(sample_run)
    assert rebuilt.resumed_from_step == rebuilt.steps
    assert rebuilt.val_loss == pytest.approx(loss, rel=1e-5)
    assert (sample_run / "result.json.damaged").read_bytes() == b"{}"


def test_somebody_elses_study_json_is_left_alone(sweep_again, tmp_path):
    folder = tmp_path / "theirs"
    (folder / "runs/first").mkdir(parents=True)
    (folder / "study.json").write_text('{"patients": 12}')
    with pytest.raises(UserError, match="may not have been written by attnres"):
        sweep_again(folder)
    assert sorted(path.name for path in folder.rglob("*")) == ["first", "runs", "study.json"]


def test_checkpoints_of_an_unknown_run_are_resumed_only_on_the_users_word(planned_run, sample_run, tmp_path):
    folder = shutil.copytree(sample_run, tmp_path / "mine", ignore=shutil.ignore_patterns("run.json", "result.json"))
    with pytest.raises(UserError, match=f"rename the folder to end in -{planned_run.identity}"):
        rebuild_announcement(planned_run, folder)
    renamed = folder.rename(tmp_path / f"mine-{planned_run.identity}")
    rebuild_announcement(planned_run, renamed)
    assert RunRecord.read(renamed).identity == planned_run.identity


def test_another_runs_folder_does_not_get_this_runs_record(planned_run, sample_study):
    (other,) = sample_study.glob("runs/short-prenorm-*")
    (other / "run.json").unlink()
    rebuild_announcement(planned_run, other)
    assert not (other / "run.json").exists()
