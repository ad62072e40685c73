"""Opening a run's folder, for everything that goes on from its weights. Most of that needs a finished run."""

import dataclasses
from pathlib import Path
from typing import Self

from attnres_jax.base.errors import UserError
from attnres_jax.records.checkpoints import kept_steps
from attnres_jax.records.run import Result, RunHeader, RunRecord, last_checkpoint
from attnres_jax.records.study import RUNS, StudyManifest


@dataclasses.dataclass(frozen=True)
class FinishedRun:
    """A run that trained to its last step."""

    folder: Path
    result: Result

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Reads the result in `folder`, or raises a `UserError` that says why it holds no finished run."""
        result = Result.read(folder)
        if result is None:
            raise UserError(_why_no_result(folder))
        if not result.has_final_weights:
            raise UserError(f"{folder} has no final checkpoint: the run {result.status}.")
        return cls(folder, result)

    def check_weights(self) -> None:
        """Raises a `UserError` unless the checkpoint of the last step is there and whole."""
        steps = self.result.steps
        if last_checkpoint(self.folder) != steps:
            finding = f"The final checkpoint of {self.folder}, step {steps}, is missing or incomplete."
            raise UserError(f"{finding} {remedy_for_lost_weights(self.folder, steps)}")


def remedy_for_lost_weights(folder: Path, step: int) -> str:
    """Says how to get a run's weights of `step` back. No command trains a run again while it has its result."""
    result = Result.read_if_intact(folder)
    if result is None or result.steps != step:
        return "Restore it from a copy."
    return (
        f"The run's loss still stands. To train its weights again, delete {folder / Result.FILE} and repeat the "
        "`attnres sweep` or `attnres train` that made it."
    )


def read_header(folder: Path) -> RunHeader:
    """Returns the result of a run that has ended in any way, and otherwise its announcement."""
    header = Result.read(folder) or RunRecord.read(folder)
    if header is None:
        raise UserError(_why_no_result(folder))
    return header


def latest_step_if_unfinished(folder: Path) -> int | None:
    """Returns the step of the newest weights of a run that has not finished. It is None if it has, or keeps none."""
    header = read_header(folder)
    if isinstance(header, Result) and header.has_final_weights:
        return None
    return max(kept_steps(folder), default=None)


def _why_no_result(folder: Path) -> str:
    if (folder / StudyManifest.FILE).exists():
        return f"{folder} is a study. Name its runs: {folder / RUNS}/*"
    if RunRecord.read(folder) is None:
        return f"{folder} is not a run's folder: it has no {RunRecord.FILE}."
    step = last_checkpoint(folder)
    progress = "has no checkpoint yet" if step is None else f"has its last checkpoint at step {step}"
    return f"{folder} is unfinished, and {progress}. Resume it first."
