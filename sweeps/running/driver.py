"""The driver, which has child processes train what a study's folder lacks: first the trials, then the reported runs.

It never starts a JAX backend, which would hold the accelerator that its runs need. In a group of hosts, each host has
a driver. They stay in step by acting only on what their children agreed on: surveys and exit statuses.
"""

import contextlib
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import note
from attnres_jax.parallel import hosts
from attnres_jax.parallel.mesh import mesh_shape
from attnres_jax.records.run import Result
from attnres_jax.records.study import read_outcomes
from sweeps.planning.runs import Run
from sweeps.running import locks, run_files, worker
from sweeps.running.child import Child
from sweeps.running.departures import warn_of_departures
from sweeps.running.ledger import Ledger
from sweeps.running.stopping import StoppedError, StopRequest, exit_status_for
from sweeps.running.survey import Survey

_STOPPED_STATUSES = (exit_status_for(signal.SIGINT), exit_status_for(signal.SIGTERM))
# How long to wait before trying a busy run again. A group has to start a worker on every host to find out.
_RETRY_SECONDS = 1
_RETRY_SECONDS_IN_GROUP = 30


class Driver:
    """Brings one study's folder up to date. Several drivers may share a folder, and never train the same run."""

    def __init__(self, ledger: Ledger, stop: StopRequest) -> None:
        self.ledger = ledger
        self.stop = stop
        self.is_leader = True
        self._device_count: int | None = None
        self._tried_identities: set[str] = set()
        self._child = Child()

    def sweep(self) -> None:
        """Gives one try to each trial and each reported run that is not done. Afterwards the ledger has all outcomes.

        Raises:
            StoppedError: A stop was asked for, and the current run is saved.
        """
        self.ledger.claim()
        self._refresh()
        if self._has_work():
            self._check_devices()
        if self.is_leader:
            warn_of_departures(self.ledger)
        with contextlib.closing(self._child):
            self._tune()
            self._train_all(self.ledger.settled_runs(), "run")

    def _has_work(self) -> bool:
        return not all(is_settled and self.ledger.is_done(run) for run, is_settled in self.ledger.reported())

    def _tune(self) -> None:
        """Trains trials until their results call for no more, and keeps the manifest up to date."""
        while True:
            if self.is_leader:
                self.ledger.write_manifest()
            untried = [trial for trial in self.ledger.tuning.trials if trial.identity not in self._tried_identities]
            if not untried:
                return
            self._train_all(untried, "LR trial")

    def _refresh(self) -> None:
        outcomes = self._survey().results if hosts.in_group() else read_outcomes(self.ledger.folder)
        self.ledger.update(outcomes)

    def _survey(self) -> Survey:
        command = [*worker.COMMAND, "survey", str(self.ledger.folder)]
        surveyor = subprocess.run(command, capture_output=True, text=True, check=False)
        if self.stop():
            raise StoppedError
        survey = Survey.find_in(surveyor.stdout)
        if survey is None:
            where = " on all hosts" if hosts.in_group() else ""
            lines = surveyor.stderr.strip().splitlines()
            cause = lines[-1].removeprefix("error: ") if lines else "no message"
            raise UserError(f"JAX could not start{where}: {cause}")
        self._device_count = survey.devices
        self.is_leader = survey.is_leader
        return survey

    def _check_devices(self) -> None:
        """Refuses a study of which any size cannot run on these devices, before the first one trains."""
        device_count = self._device_count or self._survey().devices
        for (size, _), run in self.ledger.study.cells.items():
            try:
                mesh_shape(run.config, device_count)
            except UserError as error:
                raise UserError(f"size {size}: {error}") from None

    def _train_all(self, runs: Sequence[Run], kind: str) -> None:
        """Trains those of `runs` that are not done. Any that another driver holds are passed over, then waited for."""
        self._tried_identities |= {run.identity for run in runs}
        to_train = {}
        for number, run in enumerate(runs, start=1):
            if not self.ledger.is_done(run):
                to_train[f"[{kind} {number}/{len(runs)}]"] = run
        if len(to_train) < len(runs):
            note(f"{len(runs) - len(to_train)} of {len(runs)} {kind}s are already done.")
        if not to_train:
            return

        busy = self._train_those_free(to_train)
        if busy:
            note(f"Waiting for {len(busy)} {kind}(s) that another process is training.")
        while busy:
            time.sleep(_RETRY_SECONDS_IN_GROUP if hosts.in_group() else _RETRY_SECONDS)
            busy = self._train_those_free(busy)
        self._refresh()

    def _train_those_free(self, runs_by_label: dict[str, Run]) -> dict[str, Run]:
        """Goes through the runs once, and returns those that another process holds."""
        busy = {}
        for label, run in runs_by_label.items():
            has_ended = self._try_to_train(label, run)
            if not has_ended:
                busy[label] = run
        return busy

    def _try_to_train(self, label: str, run: Run) -> bool:
        """Returns True once the run has ended in any way, and False if another process holds it."""
        if self.stop():
            raise StoppedError
        folder = self.ledger.folder_of(run)
        if self.is_leader:
            # The lock is looked at first: a run that ends in between is then seen as done, and never as free.
            is_locked = locks.is_locked(folder)
            is_done = _is_done(folder)
            if not is_locked and not is_done:
                run_files.announce(run, folder)
            elif not hosts.in_group():
                # In a group even this goes through the children, since the other drivers have not seen it.
                return is_done

        status = self._child.train(folder, self.stop)
        if status == worker.BUSY:
            return False
        has_failed = status != worker.DONE
        if status in _STOPPED_STATUSES or (has_failed and self.stop()):
            raise StoppedError
        if self.is_leader:
            self._report(label, run, status)
        if has_failed and hosts.in_group():
            self._survey()  # This waits until every host's child has ended, and finds out if a host is gone.
        return True

    def _report(self, label: str, run: Run, status: int) -> None:
        """Says how a run ended. If its worker died without a result, the driver writes the failure."""
        folder = self.ledger.folder_of(run)
        result = Result.read(folder)
        if result is None:
            how = f"was killed by signal {-status}" if status < 0 else "ended with an error"
            result = run_files.write_failure(run, folder, f"its process {how}")
        note(f"{label} {run.name}, lr {run.config.optimizer.lr:g}: {run_files.describe_ending(result)}")


def _is_done(run_folder: Path) -> bool:
    """Looks at the folder itself, since another driver may have got further than the ledger knows."""
    result = Result.read(run_folder)
    return result is not None and result.is_done
