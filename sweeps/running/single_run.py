"""Training one run in this process, or this group of processes, and recording how it ended.

A sweep's worker calls `execute`. `attnres train` calls `train_run`, which checks the devices first.
"""

import contextlib
import os
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

import jax

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import note
from attnres_jax.base.paths import write_text
from attnres_jax.parallel import hardware, hosts
from attnres_jax.records.files import Record
from attnres_jax.records.run import Result
from attnres_jax.residuals.dispatch import check_backend
from attnres_jax.training.layout import lay_out, memory_advice
from attnres_jax.training.loop import train
from sweeps.folders import run_files
from sweeps.folders.resuming import FolderState, enter_folder
from sweeps.planning.runs import Run, warn_of_repetition
from sweeps.process import resource_errors
from sweeps.process.stop_request import StoppedError, StopRequest
from sweeps.running.protocol import DISK_FULL, FAILED, Ending

# The most characters of an error that go into a result. The error log has all of it.
_LONGEST_MESSAGE = 500


class BusyError(UserError):
    """Another process is training this run."""


def train_run(run: Run, folder: Path, stop: StopRequest | None = None) -> Ending:
    """Trains a run of no study on all of this process's devices, or resumes it, or finds that it is done.

    Args:
        run: The run, from `load_run`.
        folder: A new or empty folder, or one that holds this run.
        stop: Is asked after each step whether to save and stop.

    Raises:
        StoppedError: `stop` asked for it, and the run is saved.
        UserError: The run does not fit the devices, or the folder is busy or holds something else.
    """
    # Checked first, so that a mesh which cannot work is the user's mistake and not a failed run.
    lay_out(run.config, run.account, jax.device_count(), hardware.device_memory())
    warn_of_repetition([run])
    return execute(run, folder, stop or StopRequest())


def execute(
    run: Run, folder: Path, stop: StopRequest, trunk_folders: Sequence[Path] = (), reservation: str | None = None
) -> Ending:
    """Trains or resumes a run in `folder`. An error in training ends it as failed, and is not raised.

    Args:
        run: The run.
        folder: A new or empty folder, or one that holds this run.
        stop: Is asked after each step whether to save and stop.
        trunk_folders: The folders of the other runs on its trunk, from whose forks it may start.
        reservation: As for `enter_folder`.

    Raises:
        StoppedError: `stop` asked for it, and the run is saved.
        BusyError: Another process has the run.
        DiskFullError: There is no room to write. The run is left as if it had been interrupted.
    """
    check_backend(run.config.model.depth_backend, jax.devices()[0])
    with resource_errors.naming_full_disk(folder), contextlib.ExitStack() as held:
        # One host decides, so that none can wait in a collective for another that saw a different folder.
        found = record_from_leader(FolderState, lambda: enter_folder(run, folder, held, reservation))
        if found.is_busy:
            raise BusyError(f"Another process is training in {folder}.")
        if found.result is not None:
            return Ending(result=found.result, was_already_done=True)
        return Ending(result=_train(run, folder, stop, trunk_folders), was_already_done=False)


def record_from_leader[R: Record](kind: type[R], decide: Callable[[], R]) -> R:
    """Calls `decide` on the leader alone. Every host gets its record, which travels as JSON, or its `UserError`."""
    values = hosts.from_leader(lambda: decide().to_json())
    return kind.model_validate(values)


def _train(run: Run, folder: Path, stop: StopRequest, trunk_folders: Sequence[Path]) -> Result:
    assert run.store is not None, "A run that was planned without its corpus cannot be trained."
    memory = hardware.device_memory()  # After an error, the hosts could no longer ask each other.
    try:
        measured = train(
            run.config,
            run.store,
            run.account,
            run.identity,
            folder,
            stop.at_step,
            trunk=run.trunk,
            trunk_folders=trunk_folders,
        )
    except Exception as error:
        return _fail(run, folder, error, memory)
    if measured is None:
        raise StoppedError
    return record_from_leader(Result, lambda: run_files.write_result(run, folder, measured))


def _fail(run: Run, folder: Path, error: Exception, memory: int | None) -> Result:
    """Records the error, unless it is a full disk. A host of a group then exits, as the others may have none."""
    if resource_errors.is_full_disk(error):
        if not hosts.in_group():
            raise error
        note(f"error: {resource_errors.DiskFullError.under(folder)}")
        os._exit(DISK_FULL)

    message = f"{type(error).__name__}: {error}".splitlines()[0][:_LONGEST_MESSAGE]
    if resource_errors.is_out_of_memory(error):
        layout = lay_out(run.config, run.account, jax.device_count(), memory)
        message = f"it ran out of memory. {memory_advice(layout, run.account)} ({message})"
    if not hosts.in_group():
        return _record_error(run, folder, error, message)
    try:
        # This host's exit may abort the leader, so it cannot leave the record to that. The first error is the cause.
        if not (folder / Result.FILE).exists():
            _record_error(run, folder, error, message)
    finally:
        note(f"error: {message}")
        os._exit(FAILED)  # An orderly exit would wait for hosts that are stuck waiting for this one.


def _record_error(run: Run, folder: Path, error: Exception, message: str) -> Result:
    result = run_files.write_failure(run, folder, message)
    write_text(folder / run_files.ERROR_LOG, "".join(traceback.format_exception(error)))
    return result
