"""Which runs of a study are scored, and scoring those that ended before a set was added to `data.eval_corpora`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import note, warn
from attnres_jax.base.paths import locate
from attnres_jax.inference.evaluation import lacking_sets, score_corpora, sets_of
from attnres_jax.inference.trained import TrainedRun
from attnres_jax.parallel import hosts
from attnres_jax.records import plugins
from attnres_jax.records.files import Record
from attnres_jax.records.run import Result
from attnres_jax.records.scores import Scores
from attnres_jax.records.status import Status
from attnres_jax.records.study import RUNS, StudyManifest, read_outcome
from attnres_jax.training.eval_sets import open_eval_sets
from sweeps.folders.study_state import StudyState
from sweeps.planning.runs import Run
from sweeps.process.stop_request import StopRequest
from sweeps.running.probes import ask_worker
from sweeps.running.protocol import Order


class Scored(Record):
    """A worker's answer."""

    failures: list[str]
    """Why some runs could not be scored. That must not cost a study its report, which names them."""

    @classmethod
    def of(cls, subjects: Sequence[tuple[str, Mapping[str, str]]]) -> Self:
        """Scores the run in each folder on those of its sets that it lacks."""
        failures = []
        for folder, corpora in subjects:
            try:
                run = TrainedRun.open(locate(folder))
                score_corpora(run, sets_of(run, corpora))
            except UserError as error:
                failures.append(str(error))
        return cls(failures=failures)

    def warn_of_failures(self) -> None:
        if self.failures:
            warn(f"{len(self.failures)} run(s) could not be scored on data.eval_corpora. {self.failures[0]}")


def reported_folders(study_folder: Path) -> list[Path]:
    """Returns the folders of a study's reported runs that have finished."""
    manifest = StudyManifest.read(study_folder)
    assert manifest is not None
    folders = [study_folder / RUNS / run.folder for run in manifest.runs if run.folder]
    finished = [one for one in folders if (outcome := read_outcome(one)) and outcome.status == Status.FINISHED]
    if not finished:
        raise UserError(f"{study_folder} has no finished run to score.")
    if len(finished) < len(manifest.runs):
        warn(f"Only {len(finished)} of the {len(manifest.runs)} runs of {study_folder} have finished, and are scored.")
    return finished


def finished_runs(state: StudyState) -> dict[Path, Run]:
    """Returns the reported runs that have finished, by their folders."""
    runs = {state.folder_of(run): run for run in state.settled_runs()}
    return {folder: run for folder, run in runs.items() if state.has_finished(folder.name)}


def score_further_sets(runs: Mapping[Path, Run], stop: StopRequest) -> None:
    """Has a worker give finished runs the scores that they lack. In a group, every host must call it."""
    subjects = []
    for folder, run in runs.items():
        # The hosts of a group may see different files, so they leave the choice to their leader's worker.
        if run.config.data.eval_corpora and (hosts.in_group() or _lacks_a_set(run, folder)):
            plugins.leave_receipt(folder, run.config.model_dump(mode="json"), run.defining_settings)
            subjects.append((str(folder), run.config.data.eval_corpora))
    if subjects:
        note(f"Scoring {len(subjects)} finished run(s) on data.eval_corpora.")
        order = Order(kind="score", subjects=subjects)
        ask_worker(Scored, order, stop, failure="The runs could not be scored").warn_of_failures()


def _lacks_a_set(run: Run, folder: Path) -> bool:
    assert run.store is not None
    result = Result.read_if_intact(folder)
    scores = Scores.read_if_intact(folder) or Scores(bits_per_byte=None, tasks={})
    return result is not None and bool(lacking_sets(result, scores, open_eval_sets(run.config.data, run.store)))
