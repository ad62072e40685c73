"""A run's sign of life, from which `status` tells how long ago it took a step."""

import time
from pathlib import Path
from typing import ClassVar, Self

from attnres_jax.base.errors import UserError
from attnres_jax.records.files import StoredRecord


class Heartbeat(StoredRecord):
    """It is written when a process takes up the run, every few seconds while it trains or validates, and at a stop."""

    FILE: ClassVar[str] = "heartbeat.json"

    step: int
    """The number of updates that were done."""

    time: float
    """When it was written, in seconds since 1970 on the clock of the leading host."""

    @property
    def age(self) -> float:
        """The seconds since it was written. A clock that runs ahead of ours gives 0."""
        return max(time.time() - self.time, 0.0)

    @classmethod
    def last(cls, run_folder: Path) -> Self | None:
        """Returns a run's heartbeat, or None if it has no sound one. A damaged one is replaced by the next."""
        try:
            return cls.read(run_folder)
        except UserError:
            return None
