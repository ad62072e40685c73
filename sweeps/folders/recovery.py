"""Rebuilding the records of a study or a run when they are lost or damaged.

`study.json` and `run.json` follow from the study file, and `result.json` from the run's last checkpoint, or from
training it again. A damaged file is renamed and never deleted. Nothing is touched in a folder unless something else in
it shows that it is ours.
"""

import contextlib
from pathlib import Path

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import warn
from attnres_jax.base.paths import set_aside
from attnres_jax.records.checkpoints import CHECKPOINTS
from attnres_jax.records.code import CodeRecord
from attnres_jax.records.files import DamagedRecordError, StoredRecord, list_writable_folder
from attnres_jax.records.run import Result, RunRecord
from attnres_jax.records.study import StudyManifest, run_folders
from sweeps.folders import run_files
from sweeps.planning.runs import Run, identity_in


def claim_study_folder(folder: Path) -> None:
    """Is like `StudyManifest.claim`, but also accepts a study's folder whose manifest is lost or damaged."""
    list_writable_folder(folder)
    if _intact(StudyManifest, folder) is not None:
        return
    if not any(_recorded_identity(run_folder) for run_folder in run_folders(folder)):
        StudyManifest.claim(folder)
    elif not set_aside_if_damaged(StudyManifest, folder):
        warn(f"{folder / StudyManifest.FILE} is missing, and will be rebuilt from the study file.")


def rebuild_announcement(run: Run, folder: Path) -> None:
    """Writes a run's `run.json` again if it is lost or damaged, and the folder is known to hold this run.

    Raises:
        UserError: The folder has checkpoints, and nothing is left to tell which run they belong to.
    """
    if not folder.is_dir() or _intact(RunRecord, folder) is not None:
        return
    path = folder / RunRecord.FILE
    has_checkpoints = (folder / CHECKPOINTS).exists()
    identity = _recorded_identity(folder)
    if run.identity in (identity, identity_in(folder.name)):
        was_damaged = set_aside_if_damaged(RunRecord, folder)
        if not was_damaged and (identity or has_checkpoints):
            warn(f"{path} is missing, and will be rebuilt.")
        run_files.announce(run, folder)
    elif identity is None and has_checkpoints:
        raise UserError(
            f"{path} is missing or damaged, so nothing tells which run the checkpoints beside it belong to. If they "
            f"are this run's, rename the folder to end in -{run.identity} and give that as --out."
        )


def rebuild_records(run: Run, folder: Path) -> None:
    """Writes again whatever a run that is done has lost of its `run.json`, its plugins and its `code.json`."""
    rebuild_announcement(run, folder)
    run_files.store_plugins(run, folder)
    if run.code is not None and CodeRecord.read_if_intact(folder) is None:
        run.code.write(folder)


def set_aside_if_damaged(kind: type[StoredRecord], folder: Path) -> bool:
    """Moves a damaged record out of the way of its replacement, and tells whether there was one."""
    try:
        kind.read(folder)
    except DamagedRecordError as error:
        with contextlib.suppress(FileNotFoundError):  # Another driver may have been quicker.
            kept = set_aside(folder / kind.FILE)
            warn(f"{error.finding} It is kept as {kept.name}, and will be rebuilt.")
        return True
    return False


def _recorded_identity(run_folder: Path) -> str | None:
    header = _intact(RunRecord, run_folder) or _intact(Result, run_folder)
    return header.identity if header else None


def _intact[R: StoredRecord](kind: type[R], folder: Path) -> R | None:
    """Reads without a warning, since the caller goes on to say what becomes of a damaged file."""
    try:
        return kind.read(folder)
    except DamagedRecordError:
        return None
