"""Checksums of a token file's blocks, against which every read is checked.

Hashing hundreds of gigabytes at each run's start would take minutes, and would miss what changes afterwards. Checking
the few blocks that a batch touches takes microseconds, and no damaged token ever reaches a model.
"""

import array
import dataclasses
import functools
import hashlib
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import UInt32

from attnres_jax.base.paths import is_remote

Sums = UInt32[np.ndarray, " blocks"]

BLOCK_BYTES = 2**14
# A spot check reads this many stretches of this length, which is all of a file of up to 32 MB.
SPOT_CHECKS = 128
_STRETCH_BYTES = 2**18
# A file of an object store is held in memory if a spot check would read all of it anyway.
MOST_HELD_BYTES = SPOT_CHECKS * _STRETCH_BYTES
_SEAL_BYTES = hashlib.sha256().digest_size


class ChangedFileError(Exception):
    """A file does not hold what its checksums were taken of."""


class Scan(NamedTuple):
    """What reading a whole file gives."""

    sha256: str
    size: int
    sums: Sums


@dataclasses.dataclass(frozen=True)
class CheckedFile:
    """A file on a local disk or in an object store, which is read by ranges of bytes."""

    path: Path
    size: int
    sums: Sums | None
    """The CRC-32 of each block, or None if the file is read unchecked."""

    def read(self, ranges: Sequence[range]) -> Iterator[bytes]:
        """Yields the bytes of each range.

        Raises:
            ChangedFileError: The file is gone or cut short, or a block that a range touches has changed.
        """
        wide_ranges = [self._whole_blocks(wanted) for wanted in ranges]
        for wanted, wide, content in zip(ranges, wide_ranges, self._fetch(wide_ranges), strict=True):
            self._check(wide, content)
            yield content[wanted.start - wide.start : wanted.stop - wide.start]

    def spot_check(self) -> None:
        """Reads evenly spaced stretches, so that a file that was replaced is refused before any training."""
        starts = range(0, self.size, _STRETCH_BYTES)
        count = min(SPOT_CHECKS, len(starts))
        chosen = [starts[index] for index in np.linspace(0, len(starts) - 1, count).round().astype(int)]
        for _ in self.read([range(start, min(start + _STRETCH_BYTES, self.size)) for start in chosen]):
            pass

    def _whole_blocks(self, wanted: range) -> range:
        if not 0 <= wanted.start <= wanted.stop <= self.size:
            raise IndexError(f"{self.path} has no bytes {wanted.start} to {wanted.stop}.")
        start = wanted.start - wanted.start % BLOCK_BYTES
        stop = wanted.stop + -wanted.stop % BLOCK_BYTES
        return range(start, min(stop, self.size))

    def _fetch(self, ranges: list[range]) -> Iterator[bytes]:
        if not ranges:
            return
        try:
            if is_remote(self.path) and self.size <= MOST_HELD_BYTES:
                yield from (self._content[wanted.start : wanted.stop] for wanted in ranges)
                return
            if is_remote(self.path):
                path: Any = self.path  # A remote path also has `fs` and `path`.
                starts = [wanted.start for wanted in ranges]
                stops = [wanted.stop for wanted in ranges]
                yield from path.fs.cat_ranges([path.path] * len(ranges), starts, stops, on_error="raise")
                return
            # Through a memory map, a file that is cut short would kill the process with a bus error.
            with self.path.open("rb", buffering=0) as file:
                for wanted in ranges:
                    yield os.pread(file.fileno(), len(wanted), wanted.start)
        except FileNotFoundError:
            raise ChangedFileError from None

    @functools.cached_property
    def _content(self) -> bytes:
        return self.path.read_bytes()

    def _check(self, blocks: range, content: bytes) -> None:
        if len(content) != len(blocks):
            raise ChangedFileError
        if self.sums is not None:
            found = _block_sums(content)
            first = blocks.start // BLOCK_BYTES
            if found != self.sums[first : first + len(found)].tolist():
                raise ChangedFileError


def scan(path: Path) -> Scan:
    """Takes the hash and the checksums in one reading."""
    digest = hashlib.sha256()
    sums = array.array("I")
    size = 0
    with path.open("rb") as file:
        for content in iter(lambda: file.read(_STRETCH_BYTES), b""):
            digest.update(content)
            sums.extend(_block_sums(content))
            size += len(content)
    return Scan(digest.hexdigest(), size, np.asarray(sums, "<u4"))


def save(scanned: Scan, path: Path) -> None:
    """Writes the checksums, after a seal that ties them to the hash of the file that they were taken of."""
    content = scanned.sums.tobytes()
    path.write_bytes(_seal(scanned.sha256, content) + content)


def load(path: Path, sha256: str) -> Sums | None:
    """Returns the checksums at `path`, or None if they are missing, damaged, or not of a file with that hash."""
    try:
        stored = memoryview(path.read_bytes())
    except FileNotFoundError:
        return None
    content = stored[_SEAL_BYTES:]
    return np.frombuffer(content, "<u4") if stored[:_SEAL_BYTES] == _seal(sha256, content) else None


def _seal(sha256: str, content: bytes | memoryview) -> bytes:
    seal = hashlib.sha256(sha256.encode())
    seal.update(content)
    return seal.digest()


def _block_sums(content: bytes) -> list[int]:
    view = memoryview(content)
    return [zlib.crc32(view[start : start + BLOCK_BYTES]) for start in range(0, len(view), BLOCK_BYTES)]
