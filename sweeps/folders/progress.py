"""How far the runs in a folder have come. Looking writes nothing and loads no JAX, so it is safe during a sweep."""

from pathlib import Path
from typing import Literal

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import warn
from attnres_jax.records.files import Record
from attnres_jax.records.heartbeat import Heartbeat
from attnres_jax.records.metrics import read_metrics
from attnres_jax.records.outcomes import run_folders
from attnres_jax.records.run import Result, RunFacts, RunHeader, RunRecord
from attnres_jax.records.status import Status
from attnres_jax.records.study import RUNS, PlannedRun, StudyManifest
from sweeps.folders import locks

RunKind = Literal["trial", "run"]


class RunProgress(Record):
    """Where one run stands."""

    kind: RunKind
    """Whether it is a tuning trial or a reported run."""

    size: str
    """The name of its size."""

    variant: str
    """The name of its variant."""

    seed: int
    """Its seed."""

    lr: float | None
    """Its peak learning rate, or None until tuning has settled it."""

    steps: int
    """The updates that it is to take."""

    flops: float
    """The FLOPs of all those steps."""

    status: Status
    """That of its result, or else whether it is pending, running or interrupted."""

    step: int
    """The last step that it has logged or, while it runs, taken."""

    val_loss: float | None
    """Its final validation loss, if it has finished."""

    error: str | None
    """The first line of its error, if it has failed."""

    seconds_since_step: float | None
    """For a running or interrupted run, the time since its last step, to within the half minute between two reports.
    Before a process's first step, it is the time since that process took the run up."""


class Progress(Record):
    """What `attnres status --json` prints."""

    runs: list[RunProgress]
    """The trials and then the reported runs of a study, or a single run."""

    @property
    def share_done(self) -> float:
        """The share of all their FLOPs that the runs have spent."""
        spent = sum(run.flops * run.step / run.steps for run in self.runs)
        return spent / sum(run.flops for run in self.runs)


def read_progress(folder: Path) -> Progress:
    """Returns how far each run has come in the folder of a study or of a single run."""
    study = StudyManifest.read_if_intact(folder)
    if study is not None:
        trials = [_progress("trial", trial, _folder_of(trial, folder)) for trial in study.trials]
        reported = [_progress("run", run, _folder_of(run, folder)) for run in study.runs]
        return Progress(runs=trials + reported)

    run = _header(folder)
    if run is not None:
        return Progress(runs=[_progress("run", run, folder)])

    headers = {run_folder: _header(run_folder) for run_folder in run_folders(folder)}
    runs = [_progress("run", header, run_folder) for run_folder, header in headers.items() if header]
    if not runs:
        raise UserError(f"{folder} is not the folder of a study or a run.")
    warn(f"Without {StudyManifest.FILE}, these are all runs and trials that were ever started. A sweep rebuilds it.")
    return Progress(runs=runs)


def _header(run_folder: Path) -> RunHeader | None:
    return RunRecord.read_if_intact(run_folder) or Result.read_if_intact(run_folder)


def _folder_of(run: PlannedRun, study_folder: Path) -> Path | None:
    return study_folder / RUNS / run.folder if run.folder else None


def _progress(kind: RunKind, facts: RunFacts, folder: Path | None) -> RunProgress:
    result = None
    heartbeat = None
    step = 0
    status = Status.PENDING
    if folder is not None and folder.is_dir():
        result = Result.read_if_intact(folder)
        step = max((line.step for line in read_metrics(folder)), default=0)
        if result is not None:
            status = result.status
        elif locks.is_locked(folder):
            status = Status.RUNNING
        elif step > 0:
            status = Status.INTERRUPTED
        if status in (Status.RUNNING, Status.INTERRUPTED):
            heartbeat = Heartbeat.last(folder)
    if heartbeat is not None and status == Status.RUNNING:
        step = max(step, heartbeat.step)
    return RunProgress(
        kind=kind,
        size=facts.size,
        variant=facts.variant,
        seed=facts.seed,
        lr=facts.lr,
        steps=facts.steps,
        flops=facts.flops,
        status=status,
        step=step,
        val_loss=result.val_loss if result else None,
        error=result.error if result else None,
        seconds_since_step=heartbeat.age if heartbeat else None,
    )
