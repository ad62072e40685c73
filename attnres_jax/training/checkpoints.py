"""Saving a run's state with checksums, and reading it back. `records/checkpoints.py` knows where it lies.

A checksum is computed on the devices that hold the array. Each 32-bit word is scrambled together with its position in
the whole array, and the results are added modulo 2^32. That sum is exact in any order, so an array has one checksum on
every mesh, and no host needs more than its own shards. The scrambling is one-to-one, so a change within one word always
shows. Wider damage is missed about once in 2^32. Checkpoints store these numbers, so the formula must never change.
"""

import concurrent.futures
import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import Array, Shaped, UInt32

from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import check_fences, locate
from attnres_jax.nn.params import Weights
from attnres_jax.parallel import hosts
from attnres_jax.records.checkpoints import (
    CHECKPOINTS,
    COMMITTED,
    FORKS,
    OPTIMIZER,
    PROGRESS,
    WEIGHTS,
    Checkpoint,
    DamagedCheckpointError,
    delete_unfinished,
    list_checkpoints,
    list_forks,
)
from attnres_jax.records.files import CheckedRecord, DamagedRecordError
from attnres_jax.records.finished import remedy_for_lost_weights
from attnres_jax.records.run import Timings
from attnres_jax.training import verification
from attnres_jax.training.optimizer import PLUGIN
from attnres_jax.training.program import TrainState
from attnres_jax.training.verification import scramble


class SavedProgress(CheckedRecord):
    """What a checkpoint holds beside its arrays. A stored one may have only `clock`."""

    FILE: ClassVar[str] = f"{PROGRESS}/metadata"

    clock: Timings
    """The run's time up to this checkpoint."""

    shares: list[str] | None = None
    """What the timed steps ran on, as in `Measurements.shares`."""

    trunk: str | None = None
    """The run's trunk. Only a run of the same one may start from its fork."""

    step: int | None = None
    """The number of updates, which is also the name of the checkpoint's folder."""

    arrays: dict[str, dict[str, int]] | None = None
    """The checksum of each array of the weights and of the optimizer's state."""


class _FencedHandler(ocp.CompositeCheckpointHandler):
    """Keeps a process that lost its lease in mid-save from committing. Orbax calls `finalize` just before that."""

    def finalize(self, directory: epath.Path) -> None:
        check_fences()
        super().finalize(directory)


@ocp.args.register_with_handler(_FencedHandler, for_save=True, for_restore=True)
class _FencedItems(ocp.args.Composite):
    """Orbax takes only a handler that has a type of arguments of its own."""


class CheckpointWriter:
    """Saves one run, in the background while training goes on.

    A step is published only once it is whole, and older ones are deleted only after that. So a kill at any moment
    leaves a checkpoint to resume from. If the system refuses a save, the next call raises a plain `OSError`.

    Args:
        run_folder: The run's folder, which nothing else may be saving to.
        keep: How many of the newest checkpoints stay. Forks always do.
    """

    def __init__(self, run_folder: Path, keep: int) -> None:
        verification.hide_echoes()
        self._run_folder = locate(run_folder)
        self._keep = keep
        hosts.from_leader(lambda: delete_unfinished(self._run_folder))
        # If making a folder failed in the background, the writers would wait for it until they time out.
        options = ocp.options.AsyncOptions(create_directories_asynchronously=False)
        handler = _FencedHandler(composite_options=ocp.CompositeOptions(async_options=options))
        self._checkpointer = ocp.AsyncCheckpointer(handler, async_options=options)
        self._background = concurrent.futures.ThreadPoolExecutor(max_workers=1)
        self._saving: concurrent.futures.Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with contextlib.ExitStack() as closing:
            if error_type is not None:
                closing.enter_context(contextlib.suppress(Exception))  # The first error is the one to report.
            closing.callback(self._checkpointer.close)
            closing.callback(self._background.shutdown)
            self.wait()

    def save(self, step: int, state: TrainState, progress: SavedProgress, as_fork: bool = False) -> None:
        """Starts saving, and returns as soon as the arrays have left the devices."""
        self.wait()
        parts = {WEIGHTS: state.weights, OPTIMIZER: _by_name(state.optimizer)}
        arrays = {part: checksums(named) for part, named in parts.items()}
        progress = progress.model_copy(update={"step": step, "arrays": arrays})
        items: dict[str, Any] = {part: ocp.args.StandardSave(named) for part, named in parts.items() if named}
        items[PROGRESS] = ocp.args.JsonSave(progress.to_stored_json())

        folder = self._run_folder / (FORKS if as_fork else CHECKPOINTS) / str(step)
        check_fences()
        with self._plain_errors(folder):
            self._checkpointer.save(str(folder), args=_FencedItems(**items))
        self._saving = self._background.submit(self._finish, folder)

    def wait(self) -> None:
        """Waits for the last save, and raises its error if it failed."""
        saving = self._saving
        self._saving = None
        if saving is not None:
            saving.result()

    def _finish(self, folder: Path) -> None:
        with self._plain_errors(folder):
            self._checkpointer.wait_until_finished()
        if hosts.is_leader():
            for older in list_checkpoints(self._run_folder)[: -self._keep]:
                older.remove()

    @contextlib.contextmanager
    def _plain_errors(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            plain = verification.as_os_error(error, folder)
            if plain is None:
                raise
            if hosts.is_leader():
                with contextlib.suppress(OSError):
                    delete_unfinished(self._run_folder)  # On a full disk, this makes room to record the failure.
            raise plain from None


def read_progress(checkpoint: Checkpoint) -> SavedProgress:
    """Returns what a checkpoint says of itself. The leading host reads it for all.

    Raises:
        DamagedCheckpointError: It is missing, or not as it was written.
        UserError: A newer version wrote it.
    """

    def read() -> dict[str, Any]:
        try:
            return {"progress": _read_progress(checkpoint).to_json()}
        except DamagedRecordError as error:
            cause = error.cause.partition(";")[0]  # The rest is advice for records that people edit.
            return {"damage": f"{error.path}: {cause}"}

    found = hosts.from_leader(read)
    if "damage" in found:
        raise DamagedCheckpointError(checkpoint.folder, found["damage"])
    return SavedProgress.model_validate(found["progress"])


def restore_weights(checkpoint: Checkpoint, progress: SavedProgress, like: Weights) -> Weights:
    """Loads and verifies a checkpoint's weights onto the shardings of `like`, whichever mesh wrote them."""
    return _restore_part(checkpoint, progress, WEIGHTS, like)


def restore_optimizer(checkpoint: Checkpoint, progress: SavedProgress, like: optax.OptState) -> optax.OptState:
    """Loads and verifies a checkpoint's state of the optimizer onto the shardings of `like`."""
    like_by_name = _by_name(like)
    loaded = _restore_part(checkpoint, progress, OPTIMIZER, like_by_name)
    return jax.tree.unflatten(jax.tree.structure(like), [loaded[name] for name in like_by_name])


def load_weights(run_folder: Path, like: Weights, step: int | None = None) -> Weights:
    """Loads and verifies a run's weights, and changes nothing in its folder.

    Args:
        run_folder: The run's folder.
        like: The shape and the sharding to give each array.
        step: The step of any checkpoint or fork that the run keeps. By default it is that of the last checkpoint.

    Raises:
        UserError: No such step is kept, or it is damaged. Other weights are never given in its place.
    """
    checkpoint = _find(locate(run_folder), step)
    try:
        return restore_weights(checkpoint, read_progress(checkpoint), like)
    except DamagedCheckpointError as error:
        remedy = remedy_for_lost_weights(checkpoint.run_folder, checkpoint.step)
        raise DamagedCheckpointError(checkpoint.folder, error.cause, remedy) from None


def _find(run_folder: Path, step: int | None) -> Checkpoint:
    kept = {checkpoint.step: checkpoint for checkpoint in list_forks(run_folder) + list_checkpoints(run_folder)}
    if not kept:
        raise UserError(f"{run_folder} has no checkpoint.")
    if step is None:
        return kept[max(kept)]
    if step not in kept:
        steps = ", ".join(map(str, sorted(kept)))
        raise UserError(f"{run_folder} has no checkpoint of step {step}. The steps that it keeps are: {steps}.")
    return kept[step]


def _read_progress(checkpoint: Checkpoint) -> SavedProgress:
    path = checkpoint.folder / SavedProgress.FILE
    if not checkpoint.is_committed:
        raise DamagedRecordError(checkpoint.folder / COMMITTED, "it is missing")
    progress = SavedProgress.read(checkpoint.folder)
    if progress is None:
        raise DamagedRecordError(path, "it is missing")
    if progress.step not in (None, checkpoint.step):
        raise DamagedRecordError(path, f"it is of step {progress.step}")
    return progress


def _restore_part(
    checkpoint: Checkpoint, progress: SavedProgress, part: str, like: Mapping[str, Any]
) -> dict[str, Array]:
    expected = None if progress.arrays is None else progress.arrays[part]
    if expected is not None and expected.keys() != like.keys():
        unshared = min(expected.keys() ^ like.keys())
        raise UserError(f"The checkpoint {checkpoint.folder} is of another model: only one of them has '{unshared}'.")

    with _reading(checkpoint, part) as (handler, path):
        loaded = handler.restore(path, args=ocp.args.StandardRestore(like))
    if expected is not None:
        for name, found in checksums(loaded).items():
            if found != expected[name]:
                raise DamagedCheckpointError(checkpoint.folder, f"'{name}' in {part}/ does not match its checksum")
    return loaded


@contextlib.contextmanager
def _reading(checkpoint: Checkpoint, part: str) -> Iterator[tuple[ocp.StandardCheckpointHandler, epath.Path]]:
    """Yields what reads one part of a checkpoint, and turns the errors that mean damage into ours.

    Each host reads its own shards, so only some may meet the damage. They compare notes before any goes on.
    """
    verification.hide_echoes()
    damage = None
    try:
        # A checkpointer would end in a barrier, at which the sound hosts would wait for ever for the others.
        with contextlib.closing(ocp.StandardCheckpointHandler()) as handler:
            yield handler, epath.Path(str(checkpoint.folder / part))
    except Exception as error:
        if not verification.means_damage(error):
            error.add_note(
                f"This happened in reading {checkpoint.folder}, which is kept, as nothing shows that it is damaged. "
                "If you move it away, the run goes on from an older checkpoint or from the start."
            )
            raise
        damage = verification.summary(error)

    for cause in hosts.from_all(damage):
        if cause is not None:
            raise DamagedCheckpointError(checkpoint.folder, f"{part}/ cannot be read ({cause})")


def _by_name(optimizer: optax.OptState) -> dict[str, Array]:
    """Flattens an optimizer's state under names that outlast changes in Optax's nesting."""
    named = {_leaf_name(keys): leaf for keys, leaf in jax.tree.leaves_with_path(optimizer)}
    assert len(named) == len(jax.tree.leaves(optimizer)), "Two arrays of the optimizer's state share a name."
    return named


def _leaf_name(keys: jax.tree_util.KeyPath) -> str:
    """Returns `group.field.parameter`, such as `adamw.mu.embedding`. A group's step count has no parameter."""
    dictionary_keys = [key.key for key in keys if isinstance(key, jax.tree_util.DictKey)]
    if dictionary_keys[0].startswith(PLUGIN):
        # Any optimizer's fields may repeat, so these names spell out the way from the group on.
        start = keys.index(jax.tree_util.DictKey(dictionary_keys[0]))
        return jax.tree_util.keystr(keys[start:], simple=True, separator=".")
    attributes = [key.name for key in keys if isinstance(key, jax.tree_util.GetAttrKey)]
    words = [dictionary_keys[0], attributes[-1]]
    if isinstance(keys[-1], jax.tree_util.DictKey):
        words.append(keys[-1].key)
    return ".".join(map(str, words))


def checksums(arrays: Mapping[str, Array]) -> dict[str, int]:
    """Returns the checksum of each array, by name. All hosts must call this together, and all get the same answer."""
    # One array at a time: layers repeat their shapes, so a few small programs serve the whole model.
    return {name: int(_checksum(arrays[name])) for name in sorted(arrays)}


@jax.jit
def _checksum(array: Shaped[Array, "..."]) -> UInt32[Array, ""]:
    if array.dtype.itemsize < 4:  # As a plugin's optimizer may keep.
        array = array.astype(jnp.float32)
    words = jax.lax.bitcast_convert_type(array, jnp.uint32)
    return jnp.sum(scramble(words, _positions(words.shape)), dtype=jnp.uint32)


def _positions(shape: tuple[int, ...]) -> UInt32[Array, "..."]:
    """Numbers the entries in row-major order. Flattening the array instead could gather it onto one device."""
    positions = jnp.zeros(shape, jnp.uint32)
    for axis, length in enumerate(shape):
        positions = positions * np.uint32(length) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    return positions
