"""Asynchronous checkpoints, in `checkpoints/<step>/`."""

from pathlib import Path
from typing import Self

import jax
import optax
import orbax.checkpoint as ocp
from jaxtyping import Array

from attnres_jax import records
from attnres_jax.nn.params import Weights
from attnres_jax.training.program import State


class Checkpoints:
    """Orbax publishes a step only once it is whole, and deletes older ones only after that."""

    def __init__(self, run_folder: Path, keep: int) -> None:
        self.folder = records.locate(run_folder / records.CHECKPOINTS)
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(str(self.folder), options=options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._manager.close()

    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, state: State, progress: records.Record) -> None:
        items = ocp.args.Composite(
            weights=ocp.args.StandardSave(state.weights),
            optimizer=ocp.args.StandardSave(_by_name(state.optimizer)),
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
        names = _by_name(like.optimizer)
        items = ocp.args.Composite(
            weights=ocp.args.StandardRestore(like.weights), optimizer=ocp.args.StandardRestore(names)
        )
        loaded = self._manager.restore(step, args=items)
        leaves = [loaded["optimizer"][name] for name in names]
        optimizer = jax.tree.unflatten(jax.tree.structure(like.optimizer), leaves)
        return State(loaded["weights"], optimizer), progress["progress"]


def load_weights(run_folder: Path, like: Weights) -> Weights:
    """The weights of a run's last checkpoint. Changes nothing in its folder."""
    folder = records.locate(run_folder / records.CHECKPOINTS / str(records.last_checkpoint(run_folder)))
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(str(folder / "weights"), like)


def _by_name(optimizer: optax.OptState) -> dict[str, Array]:
    """Names such as `adamw.mu.embedding`: group, field, parameter. They outlast changes in Optax's nesting."""
    named = {}
    for keys, leaf in jax.tree.leaves_with_path(optimizer):
        group = next(key.key for key in keys if isinstance(key, jax.tree_util.DictKey))
        field = [key.name for key in keys if isinstance(key, jax.tree_util.GetAttrKey)][-1]
        named[".".join(filter(None, [group, field, getattr(keys[-1], "key", None)]))] = leaf
    assert len(named) == len(jax.tree.leaves(optimizer))
    return named
