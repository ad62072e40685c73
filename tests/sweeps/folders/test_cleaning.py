import errno
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import analysis
import attnres_jax
from attnres_jax.records import leases
from sweeps.cli import app


def clean(*arguments):
    return CliRunner().invoke(app, ["clean", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(autouse=True)
def with_the_devices_of_the_tests(monkeypatch):
    monkeypatch.setattr("attnres_jax.parallel.runtime.configure", lambda cpu_devices: None)


def files(folder):
    return {
        path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and not path.name.startswith(".lock")
    }


@pytest.fixture
def run(sample_run):
    """A finished run with an older checkpoint, a fork and a checkpoint that was set aside."""
    for copy in ("checkpoints/50", "forks/72", "damaged/checkpoints-60"):
        shutil.copytree(sample_run / "checkpoints/90", sample_run / copy)
    return sample_run


def test_it_only_lists_unless_told(sample_study, run):
    before = files(sample_study)
    listed = clean(sample_study).stdout
    assert files(sample_study) == before
    assert f"runs/{run.name}/checkpoints/50 " in listed
    assert f"runs/{run.name}/checkpoints/90/optimizer " in listed
    assert "Add --yes" in listed


def test_afterwards_the_study_fits_alike_and_its_runs_load(sample_study, run):
    tokens = np.arange(8)[None]
    logits = attnres_jax.load(run).logits(tokens)
    fit = analysis.fit(sample_study).to_dict()
    before = files(sample_study)
    assert "Freed" in clean(sample_study, "--yes").stdout

    final_checkpoints = list(sample_study.glob("runs/*/checkpoints/90"))
    doomed = [run / "checkpoints/50", *(checkpoint / "optimizer" for checkpoint in final_checkpoints)]
    expected = {path: content for path, content in before.items() if not any(map(path.is_relative_to, doomed))}
    after = files(sample_study)
    for checkpoint in final_checkpoints:
        del after[checkpoint / "weights_only.txt"]
    assert after == expected
    assert analysis.fit(sample_study).to_dict() == fit
    np.testing.assert_array_equal(attnres_jax.load(run).logits(tokens), logits)
    assert clean(sample_study, "--yes").stdout == "There is nothing to remove.\n"


def lose_the_result(run):
    (run / "result.json").unlink()


def lose_the_final_checkpoint(run):
    shutil.rmtree(run / "checkpoints/90")


def cut_the_final_weights_short(run):
    for path in (run / "checkpoints/90/weights").glob("**/d/*"):
        path.write_bytes(path.read_bytes()[:20])


@pytest.mark.parametrize("mishap", [lose_the_result, lose_the_final_checkpoint, cut_the_final_weights_short])
def test_a_run_that_may_need_its_checkpoints_keeps_them(run, mishap):
    mishap(run)
    before = files(run)
    clean(run, "--yes")
    assert files(run) == before


def test_a_run_that_is_in_use_keeps_them(run):
    before = files(run)
    with leases.hold(run):
        assert "is in use" in clean(run, "--yes").stderr
    assert files(run) == before


def test_a_disk_too_full_for_a_lease_is_cleaned(run, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(leases, "_create_file", no_room)
    assert "Freed" in clean(run, "--yes").stdout


def test_another_folder_is_refused(tmp_path):
    with pytest.raises(attnres_jax.UserError, match="holds no runs"):
        clean(tmp_path, "--yes")
