import contextlib
import dataclasses

import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.records import leases
from attnres_jax.records.run import Measurements, Result, last_checkpoint
from sweeps.folders import run_files
from sweeps.folders.resuming import FolderState, enter_folder


def enter(run, folder):
    with contextlib.ExitStack() as held:
        found = enter_folder(run, folder, held)
        assert leases.is_held(folder)
    return found


def contents(folder):
    return {
        path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and not path.name.startswith(".lock")
    }


@pytest.mark.parametrize("has_diverged", [False, True])
def test_a_run_that_is_done_keeps_its_result(planned_run, sample_run, has_diverged):
    if has_diverged:
        diverged = Measurements(status="diverged", val_loss=None, resumed_from_step=0, mesh={}, seconds=None)
        run_files.write_result(planned_run, sample_run, diverged)
    before = contents(sample_run)
    assert enter(planned_run, sample_run) == FolderState(result=Result.read(sample_run))
    assert contents(sample_run) == before


def test_a_failed_run_loses_its_failure_and_keeps_its_checkpoint(planned_run, sample_run):
    run_files.write_failure(planned_run, sample_run, "out of luck")
    (sample_run / "error.log").write_text("Traceback")
    assert enter(planned_run, sample_run) == FolderState()
    assert not (sample_run / "result.json").exists() and not (sample_run / "error.log").exists()
    assert last_checkpoint(sample_run) == 90


def test_a_run_that_another_process_holds_is_not_touched(planned_run, sample_run):
    run_files.write_failure(planned_run, sample_run, "out of luck")
    before = contents(sample_run)
    with leases.hold(sample_run):
        assert enter(planned_run, sample_run).is_busy
    assert contents(sample_run) == before


def test_a_folder_of_another_run_is_left_as_it_is(planned_run, sample_run):
    optimizer = planned_run.config.optimizer.model_copy(update={"lr": 0.5, "b1": 0.8})
    other = dataclasses.replace(planned_run, config=planned_run.config.model_copy(update={"optimizer": optimizer}))
    before = contents(sample_run)
    with pytest.raises(UserError, match=r"b1 was the default, is now 0\.8; optimizer\.lr was 0\.03, is now 0\.5"):
        enter(other, sample_run)
    assert contents(sample_run) == before
