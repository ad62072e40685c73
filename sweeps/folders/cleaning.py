"""Freeing the space that ended runs no longer need: their older checkpoints, and their optimizer's state.

What stays is every record, the last weights of each run, the forks that longer horizons start from, whatever was set
aside as damaged, and all of a run that could still be resumed.
"""

import contextlib
import dataclasses
from pathlib import Path

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import warn
from attnres_jax.records import leases
from attnres_jax.records.checkpoints import OPTIMIZER, Checkpoint, list_checkpoints
from attnres_jax.records.run import Result, RunRecord
from attnres_jax.records.study import RUNS, run_folders
from attnres_jax.training.verification import verify_weights
from sweeps.process.resource_errors import is_full_disk


@dataclasses.dataclass(frozen=True)
class Removal:
    """What can go from one run's folder."""

    older: list[Checkpoint]
    """The checkpoints before the last, which go whole."""

    last: Checkpoint
    """The last checkpoint, which loses only its optimizer's state."""

    @property
    def run_folder(self) -> Path:
        return self.last.run_folder

    def sizes(self) -> dict[Path, int]:
        """Returns the bytes in each folder that would go."""
        folders = [checkpoint.folder for checkpoint in self.older] + [self.last.folder / OPTIMIZER]
        return {folder: _size(folder) for folder in folders if folder.exists()}


def plan_cleaning(folder: Path) -> list[Removal]:
    """Returns what can go from the folder of a study or of a single run. It changes nothing."""
    if (folder / RUNS).is_dir():
        folders = run_folders(folder)
    elif (folder / RunRecord.FILE).exists() or (folder / Result.FILE).exists():
        folders = [folder]
    else:
        raise UserError(f"{folder} holds no runs: it is not the folder of a run, and has no {RUNS}/.")
    removals = [_removal(run_folder) for run_folder in folders]
    return [removal for removal in removals if removal is not None]


def carry_out(removal: Removal) -> bool:
    """Removes what `removal` lists, and tells whether it did. A run is left alone if it is in use or damaged."""
    with contextlib.ExitStack() as held:
        try:
            is_ours = held.enter_context(leases.hold(removal.run_folder))
        except OSError as error:
            if not is_full_disk(error):
                raise
            # This is when cleaning is needed most, and nobody else can take a lease either.
            is_ours = not leases.is_held(removal.run_folder)
        if not is_ours or _removal(removal.run_folder) != removal:
            warn(f"{removal.run_folder} is in use, and was left as it is.")
            return False
        if removal.older and not _has_sound_weights(removal.last):
            return False
        for checkpoint in removal.older:
            checkpoint.remove()
        removal.last.drop_optimizer()
    return True


def _removal(run_folder: Path) -> Removal | None:
    result = Result.read_if_intact(run_folder)
    checkpoints = list_checkpoints(run_folder)
    if result is None or not result.is_done or not checkpoints:
        return None
    last = checkpoints[-1]
    if result.has_final_weights and last.step != result.steps:
        warn(f"{run_folder} has lost its final checkpoint, so its older ones are kept.")
        return None
    removal = Removal(older=checkpoints[:-1], last=last)
    has_nothing_to_free = not removal.older and not (last.folder / OPTIMIZER).exists()
    return None if has_nothing_to_free else removal


def _has_sound_weights(checkpoint: Checkpoint) -> bool:
    """If the last weights are damaged, an older checkpoint is the cheap way to get them back."""
    try:
        verify_weights(checkpoint)
    except UserError as error:
        warn(f"{error} The older checkpoints of this run are kept.")
        return False
    return True


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
