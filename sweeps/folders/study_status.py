"""How far the runs in a folder have come. Looking writes nothing and loads no JAX, so it is safe during a sweep."""

import math
import time
from pathlib import Path
from typing import Literal

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import warn
from attnres_jax.records import leases
from attnres_jax.records.checkpoints import CHECKPOINTS, Checkpoint, DamagedCheckpointError
from attnres_jax.records.files import Record
from attnres_jax.records.finished import FinishedRun, remedy_for_lost_weights
from attnres_jax.records.heartbeat import Heartbeat
from attnres_jax.records.metrics import read_metrics
from attnres_jax.records.run import Result, RunFacts, RunHeader, RunRecord
from attnres_jax.records.status import Status
from attnres_jax.records.study import RUNS, PlannedRun, SettingValue, StudyManifest, run_folders
from attnres_jax.training import verification
from attnres_jax.training.verification import verify_weights

RunKind = Literal["trial", "run"]

# Unless it is asked to verify all weights, a look at a folder stays quick.
_SECONDS_TO_VERIFY = 5.0
_MOST_PARAMS_TO_VERIFY = 250_000_000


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

    settings: dict[str, SettingValue]
    """Its values of the other settings that are tuned, by dotted key."""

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

    loss: float | None
    """While it runs, its last training loss."""

    seconds_left: float | None
    """While it runs, what its remaining steps take at its last rate."""

    error: str | None
    """The first line of its error, if it has failed."""

    seconds_since_step: float | None
    """For a running or interrupted run, the time since its last step, to within the half minute between two reports.
    Before a process's first step, it is the time since that process took the run up."""

    damage: str | None = None
    """What is wrong with a reported run's final weights, and the remedy. The key is there only if something is."""


class StudyProgress(Record):
    """What `attnres status --json` prints."""

    runs: list[RunProgress]
    """The trials and then the reported runs of a study, or a single run."""

    unverified: int = 0
    """How many reported runs have final weights that were not read. The key is there only if some have."""

    @property
    def share_done(self) -> float:
        """The share of all their FLOPs that the runs have spent."""
        trained = [run for run in self.runs if run.steps]  # An imported model has no steps.
        spent = sum(run.flops * run.step / run.steps for run in trained)
        return spent / sum(run.flops for run in trained) if trained else 1.0


def read_progress(folder: Path, verify_all: bool = False) -> StudyProgress:
    """Returns how far each run has come in the folder of a study or of a single run.

    Args:
        folder: The folder.
        verify_all: Whether to check the final weights of all reported runs, and not only as many as is quick.
    """
    runs: list[RunProgress] = []
    to_verify = []
    for kind, facts, run_folder in _runs_in(folder):
        result = Result.read_if_intact(run_folder) if run_folder else None
        # A run without any checkpoints was copied or tidied that way on purpose.
        if kind == "run" and run_folder and result and result.has_final_weights and (run_folder / CHECKPOINTS).exists():
            to_verify.append((len(runs), FinishedRun(run_folder, result)))
        runs.append(_progress(kind, facts, run_folder, result))

    deadline = time.monotonic() + (math.inf if verify_all else _SECONDS_TO_VERIFY)
    most_params = math.inf if verify_all else _MOST_PARAMS_TO_VERIFY
    unverified = 0
    for index, finished in to_verify:
        if time.monotonic() > deadline or finished.result.total_params > most_params:
            unverified += 1
        elif damage := _damage(finished):
            runs[index] = runs[index].model_copy(update={"damage": damage})
    return StudyProgress(runs=runs, unverified=unverified) if unverified else StudyProgress(runs=runs)


def _runs_in(folder: Path) -> list[tuple[RunKind, RunFacts, Path | None]]:
    study = StudyManifest.read_if_intact(folder)
    if study is not None:
        planned: dict[RunKind, list[PlannedRun]] = {"trial": study.trials, "run": study.runs}
        return [(kind, run, _folder_of(run, folder)) for kind, runs in planned.items() for run in runs]

    run = _header(folder)
    if run is not None:
        return [("run", run, folder)]

    headers = {run_folder: _header(run_folder) for run_folder in run_folders(folder)}
    if not any(headers.values()):
        raise UserError(f"{folder} is not the folder of a study or a run.")
    warn(f"Without {StudyManifest.FILE}, these are all runs and trials that were ever started. A sweep rebuilds it.")
    return [("run", header, run_folder) for run_folder, header in headers.items() if header]


def _damage(run: FinishedRun) -> str | None:
    steps = run.result.steps
    checkpoint = Checkpoint(run.folder / CHECKPOINTS / str(steps))
    try:
        run.check_weights()
        verify_weights(checkpoint)
    except DamagedCheckpointError as error:
        return f"{error} {remedy_for_lost_weights(run.folder, steps)}"
    except UserError as error:
        return str(error)
    except Exception as error:  # One unreadable checkpoint must not hide the other runs.
        return f"The checkpoint {checkpoint.folder} could not be read: {verification.summary(error)}"
    return None


def _header(run_folder: Path) -> RunHeader | None:
    return RunRecord.read_if_intact(run_folder) or Result.read_if_intact(run_folder)


def _folder_of(run: PlannedRun, study_folder: Path) -> Path | None:
    return study_folder / RUNS / run.folder if run.folder else None


def _progress(kind: RunKind, facts: RunFacts, folder: Path | None, result: Result | None) -> RunProgress:
    heartbeat = None
    step = 0
    trained = []
    status = Status.PENDING
    if folder is not None and folder.is_dir():
        lines = read_metrics(folder)
        step = max((line.step for line in lines), default=0)
        trained = [line for line in lines if line.loss is not None]
        if result is not None:
            status = result.status
        elif leases.is_held(folder):
            status = Status.RUNNING
        elif step > 0:
            status = Status.INTERRUPTED
        if status in (Status.RUNNING, Status.INTERRUPTED):
            heartbeat = Heartbeat.last(folder)
    if heartbeat is not None and status == Status.RUNNING:
        step = max(step, heartbeat.step)
    last = trained[-1] if trained and status == Status.RUNNING else None
    seconds_left = None
    if last and last.tokens_per_second and len(trained) > 1:  # The first step warms up.
        seconds_left = (facts.steps - step) * facts.tokens / facts.steps / last.tokens_per_second
    return RunProgress(
        kind=kind,
        size=facts.size,
        variant=facts.variant,
        seed=facts.seed,
        lr=facts.lr,
        settings=facts.settings if isinstance(facts, PlannedRun) else {},
        steps=facts.steps,
        flops=facts.flops,
        status=status,
        step=step,
        val_loss=result.val_loss if result else None,
        loss=last.loss if last else None,
        seconds_left=seconds_left,
        error=result.error if result else None,
        seconds_since_step=heartbeat.age if heartbeat else None,
    )
