"""Sweeping a study on Slurm.

Each run that is not done gets a job. One more job, the follow-up, launches the study again, which submits what tuning
calls for next or, if nothing is left, writes the report. It waits for the trials or, if there are none, for all runs.

With `workers`, so many jobs each sweep the whole study instead, and share its runs through its folder.
"""

import contextlib
import dataclasses
import functools
import math
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import note, warn
from attnres_jax.base.paths import is_remote, offline
from attnres_jax.parallel.hardware import CHIPS
from attnres_jax.records import leases
from attnres_jax.records.study import StudyManifest, read_outcomes, run_folders
from attnres_jax.training.layout import least_bytes
from sweeps.folders import run_files
from sweeps.folders.study_claim import claim_for_study, put_in_order
from sweeps.folders.study_diff import keep_earlier_results
from sweeps.folders.study_state import StudyState
from sweeps.launchers import scheduler
from sweeps.launchers.preflight import Fleet, check_and_price
from sweeps.launchers.sbatch_options import SbatchOptions
from sweeps.launchers.scheduler import seconds_to_save
from sweeps.launchers.slurm_script import batch_script
from sweeps.placement.shares import divide
from sweeps.placement.simulate import foresee
from sweeps.placement.target import parse_chip
from sweeps.placement.tasks import describe_run, reported_tasks
from sweeps.planning.layering import read_document
from sweeps.planning.runs import Run
from sweeps.planning.study import Study, load_study
from sweeps.process.stop_request import StopRequest
from sweeps.running import protocol
from sweeps.running.plugin_check import check_plugins
from sweeps.running.revisions import with_revisions
from sweeps.running.scoring import finished_runs, score_further_sets
from sweeps.running.sweep import Conclusion, conclude

_ATTNRES = (sys.executable, "-P", "-m", "sweeps")
_GIB = 2**30
# A host's memory for JAX, its compiler and the driver of one GPU.
_GIB_PER_GPU = 8
# A save copies the weights and the optimizer's state to the host, and encodes that copy.
_COPIES_OF_STATE = 2
# Without `chip`, a run gets the GPUs that it would need of this small kind.
_SMALL_GPU = "l4"


@dataclasses.dataclass(frozen=True)
class Slurm:
    """A Slurm cluster, and how to submit to it."""

    nodes: int = 1
    """The nodes of each job."""

    options: Sequence[str] = ()
    """Options for `sbatch`, which are passed on as they are."""

    dry_run: bool = False
    """Whether only to print the commands, and change nothing."""

    workers: int | None = None
    """The number of jobs that each sweep the whole study, or None for a job per run."""

    follow_up_options: Sequence[str] = ()
    """Options for the follow-up alone, which otherwise has those of `options` that ask for no resources."""

    chip: str | None = None
    """The kind of GPU, by default the type in `options` if that is a key of `CHIPS`."""

    force: bool = False
    """Whether to launch sizes that may not fit."""

    @functools.cached_property
    def _sbatch_options(self) -> SbatchOptions:
        return SbatchOptions.parse(self.options, self.nodes)

    @functools.cached_property
    def _fleet(self) -> Fleet | None:
        gpus = self._sbatch_options.gpus
        if self.chip and not gpus:
            raise UserError("--chip goes with GPUs, as in --sbatch=--gpus=8.")
        chip = parse_chip(self.chip) if self.chip else (self._sbatch_options.gpu_type or "").lower()
        return Fleet(chip, gpus, self.nodes > 1, self.workers or 1) if chip in CHIPS else None

    def launch(
        self,
        source: str,
        folder: Path,
        assignments: Sequence[str] = (),
        is_follow_up: bool = False,
        earlier_jobs: Sequence[str] = (),
    ) -> Conclusion | None:
        """Submits the runs that a study's folder lacks or, if it lacks none, writes the report.

        Args:
            source: The name of a preset or the path of a study file. The follow-up reads it again.
            folder: The study's folder, which all nodes must share.
            assignments: Texts of the form `KEY=VALUE`, as `--set` takes them.
            is_follow_up: Whether this call is the follow-up of an earlier one.
            earlier_jobs: The ids of reported runs' jobs that earlier launches submitted, and that may not have ended.

        Returns:
            What came of the study, or None if jobs were submitted or this is a dry run.
        """
        with offline(self.dry_run), contextlib.ExitStack() as held:
            return self._launch(source, folder, assignments, is_follow_up, earlier_jobs, held)

    def _launch(
        self,
        source: str,
        folder: Path,
        assignments: Sequence[str],
        is_follow_up: bool,
        earlier_jobs: Sequence[str],
        held: contextlib.ExitStack,
    ) -> Conclusion | None:
        study = load_study(read_document(source, ["studies"]), assignments, need_corpus=not self.dry_run)
        state = StudyState(study, folder)
        if not self.dry_run:
            scheduler.require("sbatch")
            state.prepare_folder()
        may_look = not (self.dry_run and is_remote(folder))
        if not is_follow_up:
            if self._sbatch_options.gpus and self._fleet is None:
                warn("Without --chip, nothing tells whether the runs fit these GPUs, or how long they take.")
            check_and_price(study, folder if may_look else None, self._fleet, self.force)
        if self.workers is not None:
            self._submit_workers(state, ["sweep", source, f"--out={folder}", *scheduler.set_options(assignments)])
            return None

        if not may_look:
            warn(f"A dry run does not look into {folder}, so it also shows the runs that are done.")
        if not self.dry_run or (may_look and run_folders(folder)):
            state = StudyState(with_revisions(study, folder, StopRequest()), folder)
        if not self.dry_run:
            held.enter_context(claim_for_study(state.study, folder))
        state.update(read_outcomes(folder) if may_look else {})
        trials = _to_submit(state.tuning.trials, state, is_follow_up)
        trial_identities = {trial.identity for trial in trials}
        runs = _to_submit(state.settled_runs(), state, is_follow_up)
        runs = [run for run in runs if run.identity not in trial_identities]
        check_plugins(trials + runs, StopRequest())
        if not self.dry_run:
            put_in_order(state)
            state.write_manifest()
        elif may_look:
            keep_earlier_results(state, dry_run=True)
        if not trials and not runs and not earlier_jobs:
            note("There is nothing to submit.")
            if self.dry_run:
                return None
            score_further_sets(finished_runs(state), StopRequest())
            return conclude(state)

        gpus = self._gpus_by_model(study)
        trial_jobs = self._submit_runs(trials, state, gpus, first_number=1)
        run_jobs = [*earlier_jobs, *self._submit_runs(runs, state, gpus, first_number=len(trials) + 1)]
        command = self._follow_up_command(source, folder, assignments)
        if trial_jobs:
            # The next round of tuning waits for no reported run. It hands them on to the last follow-up.
            command += [f"--earlier-job={job}" for job in run_jobs]
        self._submit_follow_up(command, trial_jobs or run_jobs, _log_folder(folder))
        return None

    def _gpus_by_model(self, study: Study) -> Mapping[str, int]:
        """Returns the share of a node that a sweep would give each model's runs. One that is missing gets all."""
        if not self._sbatch_options.can_shrink:
            return {}
        fleet = self._fleet or Fleet(_SMALL_GPU, self._sbatch_options.gpus, is_group=False)
        try:
            return divide(foresee(study, outcomes={}), fleet.machine(), study.config.jobs).units
        except UserError:
            return {}  # The real GPUs may be larger.

    def _submit_runs(
        self, runs: Sequence[Run], state: StudyState, gpus: Mapping[str, int], first_number: int
    ) -> list[str]:
        """Returns the ids of their jobs. Each run of a trunk waits for the one before it."""
        jobs = []
        last_job_by_lane: dict[str, str] = {}
        for number, task in enumerate(reported_tasks(runs), start=first_number):
            run = task.run
            share = gpus.get(task.model, self._sbatch_options.gpus)
            # A dry run gets no ids from Slurm.
            job = self._submit_run(run, state, share, after=last_job_by_lane.get(task.lane)) or f"JOB{number}"
            note(f"{job}: {describe_run(run)}")
            last_job_by_lane[task.lane] = job
            jobs.append(job)
        return jobs

    def _submit_run(self, run: Run, state: StudyState, gpus: int, after: str | None) -> str:
        run_folder = state.folder_of(run)
        if not self.dry_run and not leases.is_held(run_folder):
            run_files.announce(run, run_folder)
        command = [*protocol.COMMAND, "job", str(run_folder), *(str(other) for other in state.trunk_folders(run))]
        options = [] if after is None else [f"--dependency=afterany:{after}"]
        return self._submit_training(run_folder.name, command, [run], state, gpus, options)

    def _submit_workers(self, state: StudyState, arguments: Sequence[str]) -> None:
        runs = list(state.study.cells.values())
        check_plugins(runs, StopRequest())
        if not self.dry_run and not (state.folder / StudyManifest.FILE).exists():
            # Otherwise Slurm's logs would make it look like somebody else's folder.
            state.update(read_outcomes(state.folder))
            state.write_manifest()
        for number in range(self.workers or 0):
            name = f"attnres-worker-{number}"
            job = self._submit_training(name, [*_ATTNRES, *arguments], runs, state, self._sbatch_options.gpus)
            note(f"{job or f'JOB{number + 1}'}: worker {number}")

    def _submit_training(
        self,
        name: str,
        command: Sequence[str],
        runs: Sequence[Run],
        state: StudyState,
        gpus: int,
        further_options: Sequence[str] = (),
    ) -> str:
        # The last of an option wins, so the user's signal comes after ours.
        options = [f"--signal=TERM@{seconds_to_save(runs)}"]
        options += self._sbatch_options.for_training(gpus, self._memory_gib(runs, gpus))
        options += [f"--nodes={self.nodes}", "--ntasks-per-node=1", "--requeue", *further_options]
        environment = scheduler.worker_environment(str(state.folder))
        if os.environ.get(scheduler.CACHE):
            del environment[scheduler.CACHE]  # sbatch passes the user's own on.
        script = batch_script(command, self.nodes, environment, is_sweep=self.workers is not None)
        return self._sbatch(name, _log_folder(state.folder), options, script)

    def _memory_gib(self, runs: Sequence[Run], gpus: int) -> int | None:
        """Returns what one node needs. A small run on a CPU asks for none, as a site may not count memory at all."""
        state_gib = max(least_bytes(run.config, run.account) for run in runs) / _GIB
        if not gpus and state_gib < 1:
            return None
        return math.ceil((_COPIES_OF_STATE * state_gib + _GIB_PER_GPU * max(gpus, self.nodes)) / self.nodes)

    def _follow_up_command(self, source: str, folder: Path, assignments: Sequence[str]) -> list[str]:
        command = [*_ATTNRES, "launch", "slurm", source, f"--out={folder}", "--follow-up"]
        command.append(f"--nodes={self.nodes}")
        command += [f"--chip={self.chip}"] if self.chip else []
        command += [f"--sbatch={option}" for option in self.options]
        command += [f"--follow-up-sbatch={option}" for option in self.follow_up_options]
        return command + scheduler.set_options(assignments)

    def _submit_follow_up(self, command: Sequence[str], jobs: Sequence[str], log_folder: Path) -> None:
        options = [*self._sbatch_options.common, *self.follow_up_options]
        options += ["--nodes=1", f"--dependency=afterany:{':'.join(jobs)}"]
        try:
            self._sbatch("attnres-follow-up", log_folder, options, f"#!/bin/bash\nexec {shlex.join(command)}\n")
        except OSError as error:
            raise OSError(
                f"{error} The runs are queued, but not the job that goes on after them, which asks for no GPU. Launch "
                "again when they have ended, and give it a partition with --follow-up-sbatch=--partition=NAME."
            ) from None

    def _sbatch(self, name: str, log_folder: Path, options: Sequence[str], script: str) -> str:
        """Submits a script and returns its job's id."""
        # Slurm expands % in the name of a log.
        log = str(log_folder).replace("%", "%%") + "/slurm-%j.log"
        command = ["sbatch", "--parsable", f"--job-name={name}", f"--output={log}", "--open-mode=append"]
        answer = scheduler.run([*command, *options], self.dry_run, script)
        job, _, _cluster = answer.strip().partition(";")
        return job


def _to_submit(runs: Sequence[Run], state: StudyState, is_follow_up: bool) -> list[Run]:
    by_identity = {run.identity: run for run in runs}
    missing = [run for run in by_identity.values() if not state.is_done(run)]
    if is_follow_up:
        # Only what has never had a job, or a run that always fails would come back for ever.
        return [run for run in missing if not state.is_announced(run)]
    return missing


def _log_folder(study_folder: Path) -> Path:
    return Path.cwd() if is_remote(study_folder) else study_folder
