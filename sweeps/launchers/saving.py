"""How much notice a run needs before a scheduler ends it."""

from collections.abc import Iterable

from attnres_jax.training.layout import least_bytes
from sweeps.planning.runs import Run

_SECONDS_FOR_ANY_RUN = 180
# A cautious rate for a shared file system or a bucket.
_BYTES_PER_SECOND = 100e6


def seconds_to_save(runs: Iterable[Run]) -> int:
    """Returns the time in which the largest of these runs should be able to end its step and save."""
    largest = max(least_bytes(run.config, run.account) for run in runs)
    return _SECONDS_FOR_ANY_RUN + int(largest / _BYTES_PER_SECOND)
