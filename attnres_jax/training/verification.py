"""Checking a checkpoint's weights on the host.

It loads no JAX, which would take the accelerator from a running sweep, and builds no model, so it runs no plugin. The
arrays are read with TensorStore, in which Orbax stores them.
"""

import json
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import tensorstore as ts

from attnres_jax.base.paths import is_remote
from attnres_jax.records.checkpoints import PROGRESS, WEIGHTS, Checkpoint, DamagedCheckpointError
from attnres_jax.records.files import CheckedRecord, DamagedRecordError
from attnres_jax.training import storage_errors

# Any odd numbers with well mixed bits would do. These are 2^32 over the golden ratio, and one of MurmurHash3's.
_POSITION_FACTOR = np.uint32(0x9E3779B9)
_SCRAMBLE_FACTOR = np.uint32(0x85EBCA6B)


class _Checksums(CheckedRecord):
    """The part of `checkpoints.SavedProgress` that is needed here."""

    FILE: ClassVar[str] = f"{PROGRESS}/metadata"

    arrays: dict[str, dict[str, int]] | None = None


def scramble(words: Any, positions: Any) -> Any:
    """Returns the terms whose sum is an array's checksum, for uint32 arrays of NumPy or of JAX."""
    mixed = words + positions * _POSITION_FACTOR
    mixed = (mixed ^ (mixed >> 16)) * _SCRAMBLE_FACTOR
    return mixed ^ (mixed >> 13)


def verify_weights(checkpoint: Checkpoint) -> None:
    """Reads a checkpoint's weights, one array at a time, and compares them with their checksums if they have any.

    Raises:
        DamagedCheckpointError: They are not as they were written.
    """
    expected = _stored_checksums(checkpoint)
    try:
        found = _compute_checksums(checkpoint.folder / WEIGHTS)
    except Exception as error:
        if not storage_errors.means_damage(error):
            raise
        cause = f"{WEIGHTS}/ cannot be read ({storage_errors.summary(error)})"
        raise DamagedCheckpointError(checkpoint.folder, cause) from None
    for name, checksum in expected.items():
        if found.get(name) != checksum:
            raise DamagedCheckpointError(checkpoint.folder, f"'{name}' in {WEIGHTS}/ does not match its checksum")


def _stored_checksums(checkpoint: Checkpoint) -> dict[str, int]:
    try:
        stored = _Checksums.read(checkpoint.folder)
    except DamagedRecordError:
        stored = None
    if stored is None:
        raise DamagedCheckpointError(checkpoint.folder, f"{_Checksums.FILE} is missing or not as it was written")
    return stored.arrays[WEIGHTS] if stored.arrays else {}


def _compute_checksums(folder: Path) -> dict[str, int]:
    index = json.loads((folder / "_METADATA").read_bytes())
    base = f"{folder}/" if is_remote(folder) else {"driver": "file", "path": f"{folder}/"}
    # With a cache, the arrays share one reading of the database's tree.
    context = ts.Context({"cache_pool": {"total_bytes_limit": 2**26}})
    found = {}
    for entry in index["tree_metadata"].values():
        name = entry["key_metadata"][0]["key"]
        spec = {
            "driver": "zarr3" if index["use_zarr3"] else "zarr",
            "kvstore": {"driver": "ocdbt", "base": base, "path": name},
        }
        array = ts.open(spec, read=True, context=context).result().read().result()
        words = np.ravel(array).view(np.uint32)
        found[name] = int(scramble(words, np.arange(words.size, dtype=np.uint32)).sum(dtype=np.uint32))
    return found
