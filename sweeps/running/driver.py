"""Trains what a study's folder lacks, in child processes.

The driver never starts a JAX backend, which would hold the accelerator that its runs need. The drivers of
a multi-host job stay in step by acting only on what their children agreed on: surveys and exit statuses.
"""

import contextlib
import json
import subprocess
import time
from collections.abc import Sequence

from attnres_jax import records
from attnres_jax.base.errors import UserError
from attnres_jax.parallel import hosts
from attnres_jax.parallel.mesh import mesh_shape
from sweeps.cli.output import note
from sweeps.planning.runs import Run
from sweeps.running import execution, locks, worker
from sweeps.running.child import Child
from sweeps.running.ledger import Ledger
from sweeps.running.stopping import StopRequest

_STOPPED_STATUSES = (130, 143)


class StoppedError(Exception):
    """The sweep was asked to stop, and its current run is saved."""


class Driver:
    def __init__(self, ledger: Ledger, stop: StopRequest) -> None:
        self.ledger, self.stop = ledger, stop
        self.is_leader = True
        self._devices: int | None = None
        self._tried: set[str] = set()
        self._child = Child()

    def sweep(self) -> None:
        with contextlib.closing(self._child):
            self._sweep()

    def _sweep(self) -> None:
        ledger = self.ledger
        ledger.claim()
        self._refresh()
        if not all(run and ledger.is_done(run) for run in ledger.reported()):
            self._check_devices()
        while True:
            if self.is_leader:
                ledger.write_manifest()
            untried = [run for run in ledger.tuning.trials if run.identity not in self._tried]
            if not untried:
                break
            self._train_all(untried, "LR trial")
        self._train_all([run for run in ledger.reported() if run], "run")

    def _refresh(self) -> None:
        self.ledger.update(self._survey() if hosts.in_group() else records.read_outcomes(self.ledger.folder))

    def _survey(self) -> dict[str, records.Record | None]:
        command = [*worker.COMMAND, "survey", str(self.ledger.folder)]
        probe = subprocess.run(command, capture_output=True, text=True, check=False)
        if self.stop():
            raise StoppedError
        if worker.SURVEY_MARK not in probe.stdout:
            last_line = (probe.stderr.strip().splitlines() or ["no message"])[-1].removeprefix("error: ")
            raise UserError(f"JAX could not start{' on all hosts' * hosts.in_group()}: {last_line}")
        survey = json.loads(probe.stdout.partition(worker.SURVEY_MARK)[2].splitlines()[0])
        self._devices, self.is_leader = survey["devices"], survey["is_leader"]
        return survey["results"]

    def _check_devices(self) -> None:
        if self._devices is None:
            self._survey()
        for (size, _), run in self.ledger.study.cells.items():
            try:
                mesh_shape(run.config, self._devices or 1)
            except UserError as error:
                raise UserError(f"size {size}: {error}") from None

    def _train_all(self, runs: Sequence[Run], kind: str) -> None:
        """Runs that another driver holds are passed over, then waited for."""
        self._tried |= {run.identity for run in runs}
        waiting = [(f"[{kind} {n}/{len(runs)}]", run) for n, run in enumerate(runs, 1) if not self.ledger.is_done(run)]
        if len(waiting) < len(runs):
            note(f"{len(runs) - len(waiting)} of {len(runs)} {kind}s are already done.")
        if not waiting:
            return
        announced = False
        while waiting := [(label, run) for label, run in waiting if not self._train(label, run)]:
            if not announced:
                note(f"Waiting for {len(waiting)} {kind}(s) that another process is training.")
                announced = True
            time.sleep(30 if hosts.in_group() else 1)
        self._refresh()

    def _train(self, label: str, run: Run) -> bool:
        """False if another process holds the run."""
        if self.stop():
            raise StoppedError
        folder = self.ledger.folder_of(run)
        if self.is_leader:
            is_locked, is_done = (locks.is_locked(folder), execution.is_done(records.read(folder / records.RESULT)))
            if (is_done or is_locked) and not hosts.in_group():
                return is_done
            if not (is_done or is_locked):
                execution.announce(run, folder)
        status = self._child.train(folder, self.stop)
        if status == worker.BUSY:
            return False
        if status in _STOPPED_STATUSES or (status and self.stop()):
            raise StoppedError
        if self.is_leader:
            self._report(label, run, status)
        if status and hosts.in_group():
            self._survey()  # Waits until every host's child has ended, and finds out if a host is gone.
        return True

    def _report(self, label: str, run: Run, status: int) -> None:
        folder = self.ledger.folder_of(run)
        result = records.read(folder / records.RESULT)
        if result is None:
            how = f"was killed by signal {-status}" if status < 0 else "ended with an error"
            result = execution.record_failure(run, folder, f"its process {how}")
        note(f"{label} {run.name}, lr {run.config.optimizer.lr:g}: {execution.outcome(result)}")
