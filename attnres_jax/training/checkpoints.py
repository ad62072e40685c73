"""Saving and restoring a run's state, in `checkpoints/<step>/` of its folder."""

from pathlib import Path
from typing import Self

import jax
import optax
import orbax.checkpoint as ocp
from jaxtyping import Array

from attnres_jax.base.paths import locate
from attnres_jax.nn.params import Weights
from attnres_jax.records.checkpoints import CHECKPOINTS
from attnres_jax.records.files import VersionedRecord
from attnres_jax.records.run import Clock, last_checkpoint
from attnres_jax.training.program import State


class Progress(VersionedRecord):
    """What a checkpoint holds beside its arrays."""

    clock: Clock
    """The run's time up to this checkpoint."""


class Checkpoints:
    """The checkpoints of one run. They are written in the background while training goes on.

    Orbax publishes a step only once it is whole, and deletes older ones only after that. So a kill at any moment
    leaves a checkpoint to resume from.
    """

    def __init__(self, run_folder: Path, keep: int) -> None:
        self.folder = locate(run_folder / CHECKPOINTS)
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(str(self.folder), options=options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._manager.close()

    def latest_step(self) -> int | None:
        """Returns the step to resume from, or None if nothing has been saved."""
        return self._manager.latest_step()

    def save(self, step: int, state: State, progress: Progress) -> None:
        """Starts saving, and returns as soon as the arrays have left the devices."""
        items = ocp.args.Composite(
            weights=ocp.args.StandardSave(state.weights),
            optimizer=ocp.args.StandardSave(_by_name(state.optimizer)),
            progress=ocp.args.JsonSave(progress.to_stored_json()),
        )
        self._manager.save(step, args=items, force=True)

    def wait(self) -> None:
        """Waits for the last save, and raises its error if it failed."""
        self._manager.wait_until_finished()

    def restore(self, step: int, like: State) -> tuple[State, Progress]:
        """Loads a checkpoint onto the shardings of `like`, whichever mesh wrote it."""
        # This comes first, so that a newer format is refused before its arrays are read.
        stored = self._manager.restore(step, args=ocp.args.Composite(progress=ocp.args.JsonRestore()))
        progress = Progress.from_stored_json(stored["progress"], self.folder / str(step))

        optimizer_by_name = _by_name(like.optimizer)
        items = ocp.args.Composite(
            weights=ocp.args.StandardRestore(like.weights),
            optimizer=ocp.args.StandardRestore(optimizer_by_name),
        )
        loaded = self._manager.restore(step, args=items)
        leaves = [loaded["optimizer"][name] for name in optimizer_by_name]
        optimizer = jax.tree.unflatten(jax.tree.structure(like.optimizer), leaves)
        return State(loaded["weights"], optimizer), progress


def load_weights(run_folder: Path, like: Weights) -> Weights:
    """Loads the weights of a run's last checkpoint onto the shardings of `like`, and changes nothing in its folder."""
    folder = locate(run_folder / CHECKPOINTS / str(last_checkpoint(run_folder)))
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(str(folder / "weights"), like)


def _by_name(optimizer: optax.OptState) -> dict[str, Array]:
    """Flattens an optimiser's state under names that outlast changes in Optax's nesting."""
    named = {_leaf_name(keys): leaf for keys, leaf in jax.tree.leaves_with_path(optimizer)}
    assert len(named) == len(jax.tree.leaves(optimizer)), "Two arrays of the optimiser's state share a name."
    return named


def _leaf_name(keys: jax.tree_util.KeyPath) -> str:
    """Returns `group.field.parameter`, such as `adamw.mu.embedding`. A group's step count has no parameter."""
    dictionary_keys = [key.key for key in keys if isinstance(key, jax.tree_util.DictKey)]
    attributes = [key.name for key in keys if isinstance(key, jax.tree_util.GetAttrKey)]
    words = [dictionary_keys[0], attributes[-1]]
    if isinstance(keys[-1], jax.tree_util.DictKey):
        words.append(keys[-1].key)
    return ".".join(map(str, words))
