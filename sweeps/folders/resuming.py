"""Resuming: what happens when a command meets a folder that already holds work.

There is no separate way to resume. The same command is run again, and each level keeps what it finds:

1. A study finds the folder of each of its runs by the run's identity, and skips those that are done (`study_state.py`).
2. A run's folder is entered here. It must hold this very run and be free. A result that is done is kept, and the
   traces of a failure are cleared for another try.
3. The training loop starts from the newest whole checkpoint (`attnres_jax/training/loop.py` and `checkpoints.py`).
   A stop that was asked for has saved one at its last step (`stop_request.py`).
"""

import contextlib
from pathlib import Path

from attnres_jax.base.errors import UserError
from attnres_jax.records import leases
from attnres_jax.records.files import Record
from attnres_jax.records.run import Result, RunRecord
from sweeps.folders import recovery, run_files
from sweeps.planning.identity import describe_changes
from sweeps.planning.runs import Run


class FolderState(Record):
    """What was found on entering a run's folder. If it is neither busy nor done, the run is to be trained."""

    is_busy: bool = False
    """Whether another process is training the run."""

    result: Result | None = None
    """The run's result, if it is already done."""


def enter_folder(run: Run, folder: Path, held: contextlib.ExitStack, reservation: str | None = None) -> FolderState:
    """Claims a run's folder and makes it ready for training, unless the run is busy or done.

    Args:
        run: The run that is wanted.
        folder: A new or empty folder, or one that holds this run at any stage.
        held: Takes the lease, and keeps it until it is closed.
        reservation: That of `claim_run`, if the run was read from the folder's run.json, which then stays as it is.

    Raises:
        UserError: The folder holds another run, or something else.
    """
    recovery.rebuild_announcement(run, folder)
    _check_folder(run, folder)
    is_ours = held.enter_context(leases.hold(folder, reservation))
    if not is_ours:
        return FolderState(is_busy=True)
    _check_folder(run, folder)  # Again, now that nobody else can write.

    recovery.set_aside_if_damaged(Result, folder)
    result = Result.read(folder)
    if result is not None and result.is_done:
        return FolderState(result=result)
    if reservation is None:
        run_files.announce(run, folder)
    run_files.clear_failure(folder)
    return FolderState()


def _check_folder(run: Run, folder: Path) -> None:
    RunRecord.claim(folder)
    stored = RunRecord.read(folder)
    if stored is None or stored.identity == run.identity:
        return
    changes = describe_changes(stored.defining_settings, run.defining_settings)
    raise UserError(f"{folder} holds another run: {'; '.join(changes)}. Choose a new folder.")
