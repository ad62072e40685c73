"""Asynchronous checkpoints, in `checkpoints/<step>/`."""

from pathlib import Path
from typing import Any, Self

import jax
import orbax.checkpoint as ocp
from jaxtyping import Array

from attnres_jax import records
from attnres_jax.params import Weights
from attnres_jax.step import State


class Checkpoints:
    """Orbax publishes a step only once it is whole, and deletes older ones only after that."""

    def __init__(self, run_folder: Path, keep: int) -> None:
        self.folder = (run_folder / records.CHECKPOINTS).absolute()
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(self.folder, options=options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._manager.close()

    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, state: State, progress: records.Record) -> None:
        items = ocp.args.Composite(
            weights=ocp.args.StandardSave(state.weights),
            optimizer=ocp.args.StandardSave(_by_name(state.optimizer, state.weights)),
            progress=ocp.args.JsonSave({"format": records.FORMAT, **progress}),
        )
        self._manager.save(step, args=items, force=True)

    def wait(self) -> None:
        """Raises if the last save failed."""
        self._manager.wait_until_finished()

    def restore(self, step: int, like: State) -> tuple[State, records.Record]:
        """Loads onto the shardings of `like`, whichever mesh wrote the checkpoint."""
        progress = self._manager.restore(step, args=ocp.args.Composite(progress=ocp.args.JsonRestore()))
        records.check_format(progress["progress"], self.folder / str(step))
        names = _by_name(like.optimizer, like.weights)
        items = ocp.args.Composite(
            weights=ocp.args.StandardRestore(like.weights), optimizer=ocp.args.StandardRestore(names)
        )
        loaded = self._manager.restore(step, args=items)
        leaves = [loaded["optimizer"][name] for name in names]
        optimizer = jax.tree.unflatten(jax.tree.structure(like.optimizer), leaves)
        return State(loaded["weights"], optimizer), progress["progress"]


def _by_name(optimizer: Any, weights: Weights) -> dict[str, Array]:
    """Names such as `mu.embedding`, which outlast changes in how Optax nests its states."""
    named: dict[str, Array] = {}
    for keys, leaf in jax.tree.leaves_with_path(optimizer):
        words = [jax.tree_util.keystr((key,), simple=True) for key in keys]
        name = ".".join(words[-2:]) if words[-1] in weights else words[-1]
        while name in named:  # Each group of parameters has a step count of its own.
            name += "_"
        named[name] = leaf
    return named
