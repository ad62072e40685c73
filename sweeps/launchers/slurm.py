"""Sweeping a study on Slurm.

Each run that is not done gets a job. One more job, the follow-up, launches the study again, which submits what tuning
calls for next or, if nothing is left, writes the report. It waits for the trials or, if there are none, for all runs.
"""

import dataclasses
import shlex
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from attnres_jax.base.messages import note
from attnres_jax.base.paths import is_remote
from attnres_jax.parallel import hosts
from attnres_jax.records.outcomes import read_outcomes
from sweeps.folders import locks, run_files
from sweeps.folders.departures import warn_of_departures
from sweeps.folders.ledger import Ledger
from sweeps.folders.tidying import put_in_order
from sweeps.launchers import shell
from sweeps.placement.tasks import describe_run, reported_tasks
from sweeps.planning.layering import read_document
from sweeps.planning.runs import Run
from sweeps.planning.study import load_study
from sweeps.process.stopping import StopRequest, exit_status_for
from sweeps.running import worker
from sweeps.running.plugin_check import check_plugins
from sweeps.running.sweep import Conclusion, conclude

# Slurm sends SIGTERM this long before a job's time limit.
SECONDS_TO_SAVE = 180


@dataclasses.dataclass(frozen=True)
class Slurm:
    """A Slurm cluster, and how to submit to it."""

    nodes: int = 1
    """The nodes of each run."""

    options: Sequence[str] = ()
    """Options for `sbatch`, which are passed on as they are."""

    dry_run: bool = False
    """Whether only to print the commands, and change nothing."""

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
        study = load_study(read_document(source, ["studies"]), assignments)
        ledger = Ledger(study, folder)
        if not self.dry_run:
            shell.require("sbatch")
            ledger.claim()
        ledger.update(read_outcomes(folder))
        trials = _to_submit(ledger.tuning.trials, ledger, is_follow_up)
        trial_identities = {trial.identity for trial in trials}
        runs = _to_submit(ledger.settled_runs(), ledger, is_follow_up)
        runs = [run for run in runs if run.identity not in trial_identities]
        check_plugins(trials + runs, StopRequest())
        if self.dry_run:
            warn_of_departures(ledger)
        else:
            put_in_order(ledger)
            ledger.write_manifest()
        if not trials and not runs and not earlier_jobs:
            note("There is nothing to submit.")
            return None if self.dry_run else conclude(ledger)

        trial_jobs = self._submit_runs(trials, ledger, first_number=1)
        run_jobs = [*earlier_jobs, *self._submit_runs(runs, ledger, first_number=len(trials) + 1)]
        command = self._follow_up_command(source, folder, assignments)
        if trial_jobs:
            # The next round of tuning waits for no reported run. It hands them on to the last follow-up.
            command += [f"--earlier-job={job}" for job in run_jobs]
        self._submit_follow_up(command, trial_jobs or run_jobs, _log_folder(folder))
        return None

    def _submit_runs(self, runs: Sequence[Run], ledger: Ledger, first_number: int) -> list[str]:
        """Returns the ids of their jobs. Each run of a trunk waits for the one before it."""
        jobs = []
        last_job_by_lane: dict[str, str] = {}
        for number, task in enumerate(reported_tasks(runs), start=first_number):
            run = task.run
            # A dry run gets no ids from Slurm.
            job = self._submit_run(run, ledger, after=last_job_by_lane.get(task.lane)) or f"JOB{number}"
            note(f"{job}: {describe_run(run)}")
            last_job_by_lane[task.lane] = job
            jobs.append(job)
        return jobs

    def _submit_run(self, run: Run, ledger: Ledger, after: str | None) -> str:
        run_folder = ledger.folder_of(run)
        if not self.dry_run and not locks.is_locked(run_folder):
            run_files.announce(run, run_folder)
        options = [f"--nodes={self.nodes}", "--ntasks-per-node=1", "--requeue", f"--signal=TERM@{SECONDS_TO_SAVE}"]
        if after is not None:
            options.append(f"--dependency=afterany:{after}")
        script = self._run_script(run_folder, ledger.trunk_folders(run))
        return self._sbatch(run_folder.name, _log_folder(ledger.folder), options, script)

    def _run_script(self, run_folder: Path, trunk_folders: Sequence[Path]) -> str:
        """A run that is told to stop, as at the time limit, goes back into the queue, even if it hung."""
        lines = ["#!/bin/bash"]
        command = [*worker.COMMAND, "job", str(run_folder), *(str(other) for other in trunk_folders)]
        if self.nodes > 1:
            first_node = '$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)'
            lines.append(f'export {hosts.COORDINATOR}="{first_node}:$((20000 + SLURM_JOB_ID % 10000))"')
            lines.append(f"export {hosts.PROCESSES}={self.nodes}")
            # SLURM_PROCID exists only inside each task, so a shell there has to read it.
            command = ["bash", "-c", f'{hosts.PROCESS_ID}=$SLURM_PROCID exec "$@"', "bash", *command]
        lines += [
            f"srun {shlex.join(command)}",
            "status=$?",
            f'case $status in {exit_status_for(signal.SIGTERM)}|{worker.HUNG}) scontrol requeue "$SLURM_JOB_ID";; esac',
            "exit $status",
        ]
        return "\n".join(lines) + "\n"

    def _follow_up_command(self, source: str, folder: Path, assignments: Sequence[str]) -> list[str]:
        command = [sys.executable, "-P", "-m", "sweeps", "launch", "slurm", source, f"--out={folder}", "--follow-up"]
        command.append(f"--nodes={self.nodes}")
        command += [f"--sbatch={option}" for option in self.options]
        return command + shell.set_options(assignments)

    def _submit_follow_up(self, command: Sequence[str], jobs: Sequence[str], log_folder: Path) -> None:
        options = ["--nodes=1", f"--dependency=afterany:{':'.join(jobs)}"]
        self._sbatch("attnres-follow-up", log_folder, options, f"#!/bin/bash\nexec {shlex.join(command)}\n")

    def _sbatch(self, name: str, log_folder: Path, options: Sequence[str], script: str) -> str:
        """Submits a script and returns its job's id."""
        # Slurm expands % in the name of a log.
        log = str(log_folder).replace("%", "%%") + "/slurm-%j.log"
        command = ["sbatch", "--parsable", f"--job-name={name}", f"--output={log}", "--open-mode=append"]
        # Ours come last, so that they win over the user's.
        answer = shell.run([*command, *self.options, *options], self.dry_run, script)
        job, _, _cluster = answer.strip().partition(";")
        return job


def _to_submit(runs: Sequence[Run], ledger: Ledger, is_follow_up: bool) -> list[Run]:
    by_identity = {run.identity: run for run in runs}
    missing = [run for run in by_identity.values() if not ledger.is_done(run)]
    if is_follow_up:
        # Only what has never had a job, or a run that always fails would come back for ever.
        return [run for run in missing if not ledger.is_announced(run)]
    return missing


def _log_folder(study_folder: Path) -> Path:
    return Path.cwd() if is_remote(study_folder) else study_folder
