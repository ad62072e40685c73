"""`code.json`, which tells whether the code of today still computes what a run was started with.

An identity hashes settings, and so cannot see an edit of our source or of a module that a plugin imports. A hash of our
source would see too much: every upgrade would retrain every run. So a run keeps a *fingerprint*, the numbers that a
tiny model with its settings computes (`training/fingerprint.py`), which is compared up to rounding.
"""

import hashlib
import importlib.metadata
import math
import platform
from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar

from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import file_hash
from attnres_jax.records.files import CheckedRecord, Record

# As a share of the largest number in a part of a fingerprint. Float32's rounding stays well below it.
TOLERANCE = 1e-4
# The parts of a fingerprint that do not depend on the optimizer.
FORWARD_PARTS = ("losses", "depth")


class Fingerprint(Record):
    """What some code computes, and the files that it was read from."""

    source: str
    """`source_hash` at the time."""

    helpers: dict[str, str]
    """The SHA-256 of each of the user's modules that the run's plugins import, by path."""

    numbers: dict[str, list[float]]
    """What the tiny model computed, by part. It is empty for a plugin that cannot run on a CPU."""

    def has_files(self, source: str) -> bool:
        """Tells whether our source and the helpers are as they were, so that there is no need to compute."""
        return self.source == source and all(file_hash(Path(path)) == sha256 for path, sha256 in self.helpers.items())

    def matches(self, other: "Fingerprint") -> bool:
        """Tells whether both train the same function. Like a plugin, a helper counts as new after any edit."""
        has_same_helpers = sorted(self.helpers.values()) == sorted(other.helpers.values())
        has_same_function = self.agrees_with(other, self.numbers) if self.numbers else self.source == other.source
        return has_same_helpers and has_same_function

    def agrees_with(self, other: "Fingerprint", parts: Iterable[str]) -> bool:
        """Tells whether these parts differ by no more than rounding."""
        distances = [distance(self.numbers.get(part, []), other.numbers.get(part, [])) for part in parts]
        return all(one <= TOLERANCE for one in distances)


class CodeRecord(CheckedRecord):
    """The code behind one run. A run without this file is taken to be of the code that first meets it."""

    FILE: ClassVar[str] = "code.json"

    subject: str
    """A hash of the settings that the fingerprint depends on. Only fingerprints of one subject are compared."""

    revision: int
    """Counts the functions that the subject has had in the study's folder, from 0. Above 0 it is in the identity."""

    fingerprint: Fingerprint

    def store(self, folder: Path) -> None:
        """Writes the record into a run's folder, unless other code has begun that run."""
        stored = self.read_if_intact(folder)
        if stored is not None and not stored.fingerprint.matches(self.fingerprint):
            raise UserError(f"{folder} was begun by other code than this. Start again.")
        if stored != self:
            self.write(folder)


def distance(first: list[float], second: list[float]) -> float:
    """Returns the largest difference between two lists, as a share of their largest entry."""
    if len(first) != len(second):
        return math.inf
    scale = max(map(abs, first + second), default=0.0) or 1.0
    return max((abs(one - other) for one, other in zip(first, second, strict=True)), default=0.0) / scale


def present_versions() -> dict[str, str]:
    """Returns the versions of Python and of the packages that compute a run."""
    packages = ("attnres-jax", "jax", "flax", "optax")
    return {"python": platform.python_version(), **{name: importlib.metadata.version(name) for name in packages}}


def source_hash() -> str:
    """Returns a hash of the library's source, as it is on the disk now."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(" ".join(str(file_hash(path)) for path in files).encode()).hexdigest()
