"""The survey: what a driver, which must not touch a device itself, learns from a short-lived worker."""

import json
from pathlib import Path
from typing import Self

import jax

from attnres_jax.parallel import hosts
from attnres_jax.records.files import Record
from attnres_jax.records.run import Outcome
from attnres_jax.records.study import read_outcomes
from sweeps.running.leader import record_from_leader

# It starts the survey's line, which libraries' own output may surround.
_MARK = "survey: "


class Survey(Record):
    """The devices of a machine or a group of hosts, and the state of a study's folder."""

    devices: int
    """The number of devices on all hosts together."""

    is_leader: bool
    """Whether this host is the one that decides and writes."""

    results: dict[str, Outcome | None]
    """What `read_outcomes` gives on the leader, so that all hosts act on one view of the folder."""

    @classmethod
    def take(cls, study_folder: Path) -> Self:
        """Starts JAX and reads the folder. In a group, every host must call it."""

        leaders = record_from_leader(
            cls, lambda: cls(devices=jax.device_count(), is_leader=True, results=read_outcomes(study_folder))
        )
        return leaders.model_copy(update={"is_leader": hosts.is_leader()})

    def print(self) -> None:
        """Prints the survey on a line of its own."""
        print(f"\n{_MARK}{json.dumps(self.to_json())}", flush=True)

    @classmethod
    def find_in(cls, output: str) -> Self | None:
        """Returns the survey in a worker's output, or None if the worker did not get as far as printing it."""
        for line in output.splitlines():
            if line.startswith(_MARK):
                return cls.model_validate(json.loads(line.removeprefix(_MARK)))
        return None
