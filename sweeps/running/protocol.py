"""What a driver and its worker say to each other, for runs and for probes alike.

The driver writes an `Order` on the worker's stdin, and closes that to ask for a stop. The worker writes `Reply`s on a
pipe of its own, of which the last has the answer. Each travels as one line of JSON. If a worker exits without an
answer, its exit status says why.
"""

import json
import os
import signal
import sys
from typing import Any, Literal

import pydantic

from attnres_jax.records.files import Record
from attnres_jax.records.run import Result
from sweeps.process.stop_request import exit_status_for

# -P keeps the working directory off the path, where a user's own `analysis` could shadow ours.
COMMAND = (sys.executable, "-P", "-m", "sweeps.worker")

DONE = 0
FAILED = 1
DISK_FULL = 74
BUSY = os.EX_TEMPFAIL  # Another process holds the run, or has taken it over.
HUNG = 76
STOPPED = (exit_status_for(signal.SIGINT), exit_status_for(signal.SIGTERM))


class Order(Record):
    kind: Literal["train", "relay", "survey", "check", "fingerprint", "score"]
    """A relay passes the leader's decision on to its group. The rest are probes, which take a JAX backend."""

    folder: str = ""
    """The run's folder, whose run.json says what to train."""

    trunk_folders: list[str] = pydantic.Field(default_factory=list)
    """The folders of the other runs on that run's trunk."""

    reservation: str | None = None
    """With it, the worker takes over the lease that its driver took. Without a driver it claims the run itself."""

    subjects: list[Any] = pydantic.Field(default_factory=list)
    """The decision, the settings to check, the tiny models to take fingerprints of, or the runs to score."""


class Reply(Record):
    step: int | None = None
    """The step that the run has reached."""

    text: str | None = None
    """What its progress bar would say."""

    answer: dict[str, Any] | None = None
    """An `Ending`, a `Relayed`, or what a probe has found."""

    is_ready: bool = False
    """Whether the worker will take another order. If not, it exits after its answer."""


class Ending(Record):
    """How a run ended. The hosts of a group all get the leader's."""

    result: Result
    """It may also say that the run diverged or failed."""

    was_already_done: bool
    """Whether the folder already held that result, so that nothing was trained."""


class Relayed(Record):
    decision: Any
    """What the leader's driver put into its order."""


def as_line(record: Order | Reply) -> bytes:
    return json.dumps(record.model_dump(exclude_unset=True)).encode() + b"\n"
