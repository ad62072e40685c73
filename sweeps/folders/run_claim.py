"""Claiming a run before a worker starts on it, and giving up one that keeps failing.

Only the attempts since the user last asked for the study count: since the launch, or else since this sweep began. So a
worker that a scheduler restarts gets no new ones, and a user who gives the command again does.
"""

import contextlib
import os
import time
from pathlib import Path

from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import make_folder
from attnres_jax.records import leases
from attnres_jax.records.attempts import Attempts
from attnres_jax.records.files import Record
from attnres_jax.records.run import Outcome, last_checkpoint
from attnres_jax.records.study import read_outcome
from sweeps.folders import run_files
from sweeps.planning.runs import Run

# The time of the launch, in seconds since 1970. It also tells a sweep that it is a scheduler's worker.
LAUNCHED = "ATTNRES_LAUNCHED"
MOST_ATTEMPTS = 3
GIVEN_UP = f"given up after {MOST_ATTEMPTS} attempts that saved no further step"


class Claim(Record):
    """What came of claiming a run. With neither field, another process has it."""

    reservation: str | None = None
    """With this, a worker can take the run's lease over."""

    outcome: Outcome | None = None
    """How the run ended, if it is done or is given up."""


def launch_time() -> float | None:
    """Returns when the user launched the study, or None if the user started this process."""
    text = os.environ.get(LAUNCHED)
    if not text:
        return None
    if not text.isdecimal() or len(text) > 10:
        raise UserError(f"{LAUNCHED} takes the whole seconds since 1970, as `date +%s` prints them, got '{text}'.")
    return float(text)


def claim_run(run: Run, folder: Path, since: float) -> Claim:
    """Reserves a run that is free and counts the attempt, unless it is done or has had its attempts since `since`."""
    outcome = read_outcome(folder)
    if outcome is not None and outcome.is_done:
        return Claim(outcome=outcome)
    make_folder(folder)
    reservation = leases.reserve(folder)
    if reservation is None:
        return Claim()

    outcome = read_outcome(folder)  # Its holder may have ended it just now.
    is_done = outcome is not None and outcome.is_done
    if not is_done and _count_attempt(folder, since):
        return Claim(reservation=reservation)
    if outcome is None:
        run_files.write_failure(run, folder, f"it was {GIVEN_UP}. The last one hung, or its machine was lost")
    leases.cancel(folder, reservation)
    return Claim(outcome=read_outcome(folder))


def withdraw_attempt(folder: Path) -> None:
    """Takes back the last attempt, which is ending through no fault of its run. A full disk may prevent that."""
    with contextlib.suppress(OSError):
        attempts = Attempts.read_if_intact(folder)
        if attempts is not None:
            Attempts(step=attempts.step, starts=attempts.starts[:-1]).write(folder)


def _count_attempt(folder: Path, since: float) -> bool:
    """Notes a new attempt, and returns False in its place if there have been enough."""
    step = last_checkpoint(folder) or 0
    stored = Attempts.read_if_intact(folder)
    earlier = stored.starts if stored is not None and stored.step >= step else []
    starts = [start for start in earlier if start >= since]
    if len(starts) >= MOST_ATTEMPTS:
        return False
    # On a clock that lags behind the launcher's, the attempt must still count.
    Attempts(step=step, starts=[*starts, max(time.time(), since)]).write(folder)
    return True
