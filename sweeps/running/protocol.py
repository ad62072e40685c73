"""What a driver and its worker say to each other. Each record travels as one line of JSON."""

import json
import sys

from attnres_jax.records.files import Record

COMMAND = (sys.executable, "-P", "-m", "sweeps.worker")
HUNG = 76


class Order(Record):
    """The driver asks for a run, on the worker's stdin. Closing that asks for a stop."""

    folder: str
    """The run's folder, whose run.json says what to train."""

    trunk_folders: list[str]
    """The folders of the other runs on its trunk."""


class Reply(Record):
    """The worker reports on a pipe of its own. A run ends with `is_ready`, or else with the worker's exit."""

    step: int | None = None
    """The step that the run has reached."""

    text: str | None = None
    """What its progress bar would say."""

    was_already_done: bool = False
    """Whether another process had ended the run by the time that this worker got to it."""

    is_ready: bool = False
    """Whether the run is done and the worker will take another."""


def as_line(record: Order | Reply) -> bytes:
    """Returns a record as it is sent."""
    return json.dumps(record.to_json()).encode() + b"\n"
