"""The folders of a run's checkpoints: listing them, setting one aside and removing one. None of it needs JAX.

    checkpoints/<step>/   the newest few, to resume from; the last one holds the final weights
    forks/<step>/         kept for good, for longer runs of the same trunk to start from
    damaged/              whatever failed its checks, kept for the user to look at

`training/checkpoints.py` writes and reads what is in them.
"""

import dataclasses
import itertools
from pathlib import Path
from typing import Any

from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import PARTIAL_SUFFIX, check_fences, delete_tree, is_remote, write_text

CHECKPOINTS = "checkpoints"
FORKS = "forks"
DAMAGED = "damaged"

# The three parts of a checkpoint, each a folder.
WEIGHTS = "weights"
OPTIMIZER = "optimizer"
PROGRESS = "progress"

# Orbax writes this file last.
COMMITTED = "commit_success.txt"
# On a local disk, Orbax writes under a name with this ending and then renames.
_BEING_WRITTEN = ".orbax-checkpoint-tmp"
# This file tells an optimizer's state that was dropped on purpose from one that was lost.
_WEIGHTS_ONLY = "weights_only.txt"


class DamagedCheckpointError(UserError):
    """A checkpoint is not as it was written. In a group of hosts, all raise this together."""

    def __init__(self, folder: Path, cause: str, remedy: str = "") -> None:
        self.cause = cause
        super().__init__(f"The checkpoint {folder} is damaged: {cause}. {remedy}".strip())


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The state of a run after some step, as it lies on a disk or in an object store."""

    folder: Path

    @property
    def step(self) -> int:
        """The number of updates that it has had."""
        return int(self.folder.name)

    @property
    def run_folder(self) -> Path:
        return self.folder.parent.parent

    @property
    def is_fork(self) -> bool:
        """Whether it is kept for longer runs to start from."""
        return self.folder.parent.name == FORKS

    @property
    def is_committed(self) -> bool:
        """Whether it was written to the end. That says nothing of damage since."""
        return (self.folder / COMMITTED).exists()

    @property
    def has_optimizer(self) -> bool:
        """Whether training can go on from it, which it cannot after `drop_optimizer`."""
        return not (self.folder / _WEIGHTS_ONLY).exists()

    def drop_optimizer(self) -> None:
        """Deletes the optimizer's state, and leaves weights that still load and verify. It is safe to repeat."""
        write_text(self.folder / _WEIGHTS_ONLY, "The optimizer's state was deleted to save space.\n")
        delete_tree(self.folder / OPTIMIZER)

    def remove(self) -> None:
        """Deletes it. If that is interrupted, what is left is not taken for a checkpoint."""
        check_fences()
        if is_remote(self.folder):
            (self.folder / COMMITTED).unlink(missing_ok=True)
            delete_tree(self.folder)
            return
        doomed = self.folder.with_name(self.folder.name + PARTIAL_SUFFIX)
        delete_tree(doomed)
        self.folder.rename(doomed)
        delete_tree(doomed)

    def set_aside(self) -> Path:
        """Moves it to `damaged/` in its run's folder, and returns its new place. Nothing there is overwritten."""
        label = f"{self.folder.parent.name}-{self.folder.name}"
        names = itertools.chain([label], (f"{label}.{number}" for number in itertools.count(2)))
        places = (self.run_folder / DAMAGED / name for name in names)
        place = next(place for place in places if not place.exists())
        check_fences()
        if is_remote(self.folder):
            _copy_objects(self.folder, place)
            self.remove()
        else:
            place.parent.mkdir(exist_ok=True)
            self.folder.rename(place)
        return place


def list_checkpoints(run_folder: Path) -> list[Checkpoint]:
    """Returns a run's committed checkpoints, oldest first and without its forks."""
    return [checkpoint for checkpoint in numbered_folders(run_folder / CHECKPOINTS) if checkpoint.is_committed]


def list_forks(run_folder: Path) -> list[Checkpoint]:
    """Returns the committed forks that a run keeps, oldest first."""
    return [fork for fork in numbered_folders(run_folder / FORKS) if fork.is_committed]


def kept_steps(run_folder: Path) -> list[int]:
    """Returns, in order, every step of a run whose weights are kept in a checkpoint or a fork."""
    return sorted({checkpoint.step for checkpoint in list_checkpoints(run_folder) + list_forks(run_folder)})


def numbered_folders(parent: Path) -> list[Checkpoint]:
    """Returns what is, or once was, a whole checkpoint in a `checkpoints/` or `forks/` folder, oldest first.

    On a local disk a checkpoint gets its name only when it is whole, so one that is not committed has lost a file. In
    an object store it has its name from the start, and such a one was never finished.
    """
    found = [Checkpoint(path) for path in _children(parent) if _is_step(path.name)]
    if is_remote(parent):
        found = [checkpoint for checkpoint in found if checkpoint.is_committed]
    return sorted(found, key=lambda checkpoint: checkpoint.step)


def delete_unfinished(run_folder: Path) -> None:
    """Deletes what interrupted saves and removals left behind. Call it only while no save can still succeed."""
    for path in _children(run_folder / CHECKPOINTS) + _children(run_folder / FORKS):
        is_unfinished_object = is_remote(path) and _is_step(path.name) and not Checkpoint(path).is_committed
        if is_unfinished_object or path.name.endswith((_BEING_WRITTEN, PARTIAL_SUFFIX)):
            delete_tree(path)


def _is_step(name: str) -> bool:
    return name.isascii() and name.isdigit()


def _children(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def _copy_objects(source: Any, target: Any) -> None:
    """An object store has no folders to rename, so each object is copied within it."""
    for name in source.fs.find(source.path):
        source.fs.cp_file(name, target.path + name.removeprefix(source.path))
