"""Telling whether a checkpoint is damaged: checking its weights on the host, and reading Orbax's errors.

It loads no JAX, which would take the accelerator from a running sweep, and builds no model, so it runs no plugin. The
arrays are read with TensorStore, in which Orbax stores them. Orbax passes on TensorStore's errors as text, inside
errors of its own.
"""

import errno
import functools
import json
import logging
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import tensorstore as ts

from attnres_jax.base.paths import is_remote
from attnres_jax.records.checkpoints import PROGRESS, WEIGHTS, Checkpoint, DamagedCheckpointError
from attnres_jax.records.files import CheckedRecord, DamagedRecordError

# Any odd numbers with well mixed bits would do. These are 2^32 over the golden ratio, and one of MurmurHash3's.
_POSITION_FACTOR = np.uint32(0x9E3779B9)
_SCRAMBLE_FACTOR = np.uint32(0x85EBCA6B)


_LONGEST_SUMMARY = 160
_ERRNO_IN_TEXT = re.compile(r"(?:os_error_code='|OS error |\[Errno )(\d+)")
# The system's ways to say that a file is gone, or is not what it was.
_ERRNOS_OF_DAMAGE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR)
# TensorStore's ways to say that what it read is corrupt, cut short or missing.
_TENSORSTORE_DAMAGE = re.compile(
    r"^(DATA_LOSS|OUT_OF_RANGE|NOT_FOUND|FAILED_PRECONDITION): .*OCDBT database|OCDBT database.*Error decoding"
)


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
        if not means_damage(error):
            raise
        cause = f"{WEIGHTS}/ cannot be read ({summary(error)})"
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


def means_damage(error: BaseException) -> bool:
    """Tells whether a failure to read proves that what is stored is not what was written.

    Only that may set a checkpoint aside. Any other error may be the machine's, the network's, a library's or ours.
    """
    number = _errno(error)
    if number is not None:
        return number in _ERRNOS_OF_DAMAGE
    *_, first_cause = _causes(error)
    if isinstance(first_cause, FileNotFoundError | json.JSONDecodeError | UnicodeDecodeError):
        return True
    return isinstance(first_cause, ValueError) and _TENSORSTORE_DAMAGE.search(str(first_cause)) is not None


def as_os_error(error: BaseException, path: Path) -> OSError | None:
    """Returns the plain `OSError` behind a failure to write to `path`, such as a full disk, if there is one."""
    number = _errno(error)
    return None if number is None else OSError(number, os.strerror(number), str(path))


def summary(error: BaseException) -> str:
    """Returns the start of the message of the error's first cause."""
    *_, first_cause = _causes(error)
    text = " ".join(str(first_cause).split()) or type(first_cause).__name__
    return text if len(text) <= _LONGEST_SUMMARY else f"{text[:_LONGEST_SUMMARY]}..."


@functools.cache
def hide_echoes() -> None:
    """Keeps a failure from being printed again by every read or write that was under way beside it.

    Orbax raises the first error and abandons the other tasks. Each of them prints a traceback whenever it ends, which
    may be much later. So these filters stay for the life of the process, and they pass everything else.
    """
    earlier_hook = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        # TensorStore calls back from its own thread, into an event loop that Orbax has closed by then.
        is_late_callback = unraisable.object is None and str(unraisable.exc_value) == "Event loop is closed"
        if not is_late_callback and not _comes_from_orbax(unraisable.exc_value):
            earlier_hook(unraisable)

    def is_worth_showing(record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        return "/orbax/" not in record.getMessage() and not _comes_from_orbax(error)

    def is_no_orbax_traceback(record: logging.LogRecord) -> bool:
        # Each thread of a failed save logs the error that Orbax then raises, and that we report.
        return not (record.exc_info and "/orbax/" in record.pathname)

    sys.unraisablehook = hook
    logging.getLogger("absl").addFilter(is_no_orbax_traceback)
    logging.getLogger("asyncio").addFilter(is_worth_showing)
    # Python also warns of each task that Orbax abandoned before it began.
    abandoned = "coroutine '(async_serialize_from_host|Store._get_array_metadatas).* was never awaited"
    warnings.filterwarnings("ignore", abandoned, RuntimeWarning)


def _comes_from_orbax(error: BaseException | None) -> bool:
    """Orbax works through TensorStore's OCDBT and through etils, in threads that may show no frame of its own."""
    if "OCDBT database" in str(error):
        return True
    frames = traceback.walk_tb(error.__traceback__ if error else None)
    return any(frame.f_globals.get("__name__", "").startswith(("orbax.", "etils.")) for frame, _ in frames)


def _errno(error: BaseException) -> int | None:
    for cause in _causes(error):
        if isinstance(cause, OSError) and isinstance(cause.errno, int):
            return cause.errno
        found = _ERRNO_IN_TEXT.search(str(cause))
        if found:
            return int(found[1])
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the error, then the one that it was raised from, and so on."""
    while error is not None:
        yield error
        error = error.__cause__
