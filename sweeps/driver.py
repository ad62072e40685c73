"""Trains what a study's folder lacks, one child process per run.

The driver never starts a JAX backend, which would hold the accelerator that its runs need.
"""

import math
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from attnres_jax import records
from attnres_jax.errors import UserError
from attnres_jax.parallel.mesh import mesh_shape
from sweeps import execution, folders, worker
from sweeps.output import note
from sweeps.runs import Run
from sweeps.stopping import StopRequest
from sweeps.study import Study
from sweeps.tuning import Tuning, tune

# -P keeps the working directory off the path, where a user's own `analysis` could shadow ours.
_WORKER = [sys.executable, "-P", "-m", worker.__name__]
_STOPPED_STATUSES = (130, 143)


class StoppedError(Exception):
    """The sweep was asked to stop, and its current run is saved."""


class Driver:
    def __init__(self, study: Study, folder: Path, stop: StopRequest) -> None:
        self.study, self.folder, self.stop = study, folder, stop
        self._tried: set[str] = set()
        stored = records.claim(folder, records.STUDY)
        if stored is not None and stored.get("name") != study.config.name:
            name = f"the study '{stored['name']}'" if stored.get("name") else "another study"
            raise UserError(f"{folder} holds {name}. Choose a new folder.")
        # Found by identity, so that renaming a size or a variant trains nothing again.
        self._names = {path.name.rpartition("-")[2]: path.name for path in (folder / records.RUNS).glob("*")}

    def sweep(self) -> None:
        tuning = tune(self.study, self._loss_of)
        if not all(run and folders.is_done(self._folder_of(run)) for _, run in self._reported(tuning)):
            self._check_devices()
        while True:
            self._write_manifest(tuning)
            untried = [run for run in tuning.trials if run.identity not in self._tried]
            if not untried:
                break
            self._train_all(untried, "LR trial")
            tuning = tune(self.study, self._loss_of)
        self._train_all([run for _, run in self._reported(tuning) if run], "run")

    def _reported(self, tuning: Tuning) -> list[tuple[Run, Run | None]]:
        """Each reported run as planned, and as it will be trained; None while its rate is open."""
        if self.study.config.tuning is None:
            return [(run, run) for run in self.study.reported_runs()]
        pairs = []
        for run in self.study.reported_runs():
            cell = (run.config.size_name, run.config.variant)
            choice = tuning.choices.get(cell)
            pairs.append((run, self.study.run(*cell, run.config.seed, choice.lr) if choice else None))
        return pairs

    def _folder_of(self, run: Run) -> Path:
        return self.folder / records.RUNS / self._names.setdefault(run.identity, run.folder_name)

    def _loss_of(self, run: Run) -> float | None:
        result = records.read(self._folder_of(run) / records.RESULT)
        if result is None or result["status"] == "failed":
            return None
        return math.inf if result["status"] == "diverged" else result["val_loss"]

    def _write_manifest(self, tuning: Tuning) -> None:
        def entry(planned: Run, run: Run | None) -> records.Record:
            if run is None:
                return {**planned.describe(), "lr": None, "folder": None}
            return {**run.describe(), "folder": self._folder_of(run).name}

        config = self.study.config
        manifest = {
            **config.model_dump(mode="json"),
            "baseline": config.baseline_name,
            "runs": [entry(*pair) for pair in self._reported(tuning)],
            "trials": [entry(run, run) for run in tuning.trials],
            "learning_rates": tuning.describe(),
        }
        records.write(self.folder / records.STUDY, manifest)

    def _check_devices(self) -> None:
        probe = subprocess.run([*_WORKER, worker.COUNT_DEVICES], capture_output=True, text=True, check=False)
        if probe.returncode:
            last_line = (probe.stderr.strip().splitlines() or ["no message"])[-1]
            raise UserError(f"JAX could not start: {last_line.removeprefix('error: ')}")
        for (size, _), run in self.study.cells.items():
            try:
                mesh_shape(run.config, int(probe.stdout.split()[-1]))
            except UserError as error:
                raise UserError(f"size {size}: {error}") from None

    def _train_all(self, runs: Sequence[Run], kind: str) -> None:
        """Runs that another driver holds are passed over, then waited for."""
        waiting = [(f"[{kind} {number}/{len(runs)}]", run) for number, run in enumerate(runs, 1)]
        if done := sum(folders.is_done(self._folder_of(run)) for run in runs):
            note(f"{done} of {len(runs)} {kind}s are already done.")
        announced = False
        while waiting := [(label, run) for label, run in waiting if not self._train(label, run)]:
            if not announced:
                note(f"Waiting for {len(waiting)} {kind}(s) that another process is training.")
                announced = True
            time.sleep(1)

    def _train(self, label: str, run: Run) -> bool:
        """False if another process holds the run."""
        if self.stop():
            raise StoppedError
        folder = self._folder_of(run)
        if not folders.is_done(folder) and run.identity not in self._tried:
            folder.mkdir(parents=True, exist_ok=True)
            with folders.lock(folder) as descriptor:
                if descriptor is None:
                    return False
                if not folders.is_done(folder):
                    result = self._train_in_child(run, folder, descriptor)
                    note(f"{label} {run.name}, lr {run.config.optimizer.lr:g}: {execution.outcome(result)}")
        self._tried.add(run.identity)
        return True

    def _train_in_child(self, run: Run, folder: Path, lock: int) -> records.Record:
        execution.begin(run, folder)
        # Leaving the block closes the child's stdin, which makes it save and stop, and waits for it.
        with subprocess.Popen([*_WORKER, str(folder)], stdin=subprocess.PIPE, pass_fds=[lock]) as child:
            while child.poll() is None and not self.stop():
                time.sleep(0.05)
        if result := records.read(folder / records.RESULT):
            return result
        if self.stop() or child.returncode in _STOPPED_STATUSES:
            raise StoppedError
        how = f"was killed by signal {-child.returncode}" if child.returncode < 0 else "ended with an error"
        return execution.record_failure(run, folder, f"its process {how}")
