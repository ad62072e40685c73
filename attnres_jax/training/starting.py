"""Where a process takes up a run: at the latest intact checkpoint or fork that leads to it, or else at the start."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import warn
from attnres_jax.base.paths import locate
from attnres_jax.nn.params import Weights
from attnres_jax.parallel import hosts
from attnres_jax.records.checkpoints import CHECKPOINTS, FORKS, Checkpoint, numbered_folders
from attnres_jax.records.finished import FinishedRun
from attnres_jax.residuals.attnres import BlockAttnRes
from attnres_jax.training.checkpoints import (
    DamagedCheckpointError,
    SavedProgress,
    load_weights,
    read_progress,
    restore_optimizer,
    restore_weights,
)
from attnres_jax.training.init_from import find_parent, is_retrofit
from attnres_jax.training.program import Program, TrainState
from attnres_jax.training.stopwatch import NO_TIME


class Start(NamedTuple):
    state: TrainState
    progress: SavedProgress

    source: Checkpoint | None
    """The checkpoint or fork that was restored, which may be another run's. It is None at step 0."""

    @property
    def step(self) -> int:
        """The number of updates that are done."""
        return 0 if self.source is None else self.source.step


def find_start(program: Program, steps: int, folder: Path, trunk: str | None, trunk_folders: Sequence[Path]) -> Start:
    """Restores the latest state that the run has passed through. What is damaged is set aside on the way.

    Args:
        program: The run's model and optimizer.
        steps: The run's length.
        folder: The run's folder.
        trunk: The run's trunk, if it has one.
        trunk_folders: The folders of the runs whose forks it may start from.
    """
    candidates = hosts.from_leader(lambda: _candidates(program, steps, folder, trunk_folders))
    for location in candidates:
        checkpoint = Checkpoint(locate(location))
        is_own = checkpoint.run_folder == folder
        try:
            progress = read_progress(checkpoint)
            if is_own or progress.trunk == trunk:
                return Start(_restore(program, checkpoint, progress), progress, checkpoint)
        except DamagedCheckpointError as error:
            _set_aside(checkpoint, error, is_own)
    return Start(program.initial_state(starting_weights(program)), SavedProgress(clock=NO_TIME), source=None)


def starting_weights(program: Program) -> Weights:
    """Returns a run's weights at step 0, which are its parent's if it has one."""
    parent = find_parent(program.config)
    if parent is None:
        return program.initial_weights()
    try:
        if is_retrofit(program.config, parent):
            return _retrofitted(program, parent)
        return load_weights(parent.folder, program.abstract_state.weights, parent.result.steps)
    except UserError as error:
        raise UserError(f"train.init_from: {error}") from None


def _retrofitted(program: Program, parent: FinishedRun) -> Weights:
    """AttnRes takes over PreNorm's backbone and norms, and its own weights start as they always do."""
    as_prenorm = program.config.model_copy(update={"residual": {"scheme": "prenorm"}})
    like = Program(as_prenorm, program.params["embedding"].shape[0], program.mesh).abstract_state.weights
    weights = load_weights(parent.folder, like, parent.result.steps)
    scheme = program.model.residual
    assert isinstance(scheme, BlockAttnRes)
    for site in scheme.split_sites:
        _, *further_rows = scheme.rows_of(site)
        weights |= {f"residual.norms.{row}.gain": weights[f"residual.norms.{site}.gain"].copy() for row in further_rows}
    return program.initial_weights(program.params.keys() - weights.keys()) | weights


def _candidates(program: Program, steps: int, folder: Path, trunk_folders: Sequence[Path]) -> list[str]:
    """Returns the folders to try in turn: the latest first, and of one step the run's own first."""
    config = program.config
    found = numbered_folders(folder / CHECKPOINTS) + numbered_folders(folder / FORKS)
    if config.checkpoint.share_trunk:
        siblings = [sibling for sibling in map(locate, trunk_folders) if sibling != folder]
        forks = [fork for sibling in siblings for fork in numbered_folders(sibling / FORKS)]
        found += [fork for fork in forks if fork.step <= config.optimizer.fork_step(steps)]

    # At the last step only the validation is left to do, which needs no optimizer.
    usable = [one for one in found if one.has_optimizer or (one.step == steps and one.run_folder == folder)]
    return [str(checkpoint.folder) for checkpoint in sorted(usable, key=lambda checkpoint: -checkpoint.step)]


def _restore(program: Program, checkpoint: Checkpoint, progress: SavedProgress) -> TrainState:
    like = program.abstract_state
    weights = restore_weights(checkpoint, progress, like.weights)
    if not hosts.from_leader(lambda: checkpoint.has_optimizer):
        return program.initial_state(weights)
    return TrainState(weights, restore_optimizer(checkpoint, progress, like.optimizer))


def _set_aside(checkpoint: Checkpoint, error: DamagedCheckpointError, is_own: bool) -> None:
    def move() -> None:
        # Another run's fork is in nobody's way, and a third run may have just moved it.
        harmless = () if is_own else (OSError,)
        ending = "It is not used."
        with contextlib.suppress(*harmless):
            ending = f"It is set aside as {checkpoint.set_aside()}."
        warn(f"{error} {ending}")

    hosts.from_leader(move)
