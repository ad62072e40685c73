"""The count of a run's attempts, which all workers of a study share through the run's folder."""

from typing import ClassVar

from attnres_jax.records.files import CheckedRecord


class Attempts(CheckedRecord):
    """The attempts that have not got beyond a run's last checkpoint. The file goes when the run is done.

    Each is written down before it begins, since one that takes its machine with it could not be afterwards.
    """

    FILE: ClassVar[str] = "attempts.json"

    step: int
    """The step of that checkpoint, or 0."""

    starts: list[float]
    """When each began, in seconds since 1970."""
