"""Sweeping a study on Slurm.

Each run that is not done gets a job. One more job, the follow-up, waits for them all and then launches the study
again, which submits what tuning calls for next or, if nothing is left, writes the report.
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
from attnres_jax.records.study import read_outcomes
from sweeps.launchers import shell
from sweeps.planning.layering import read_document
from sweeps.planning.runs import Run
from sweeps.planning.study import load_study
from sweeps.running import locks, run_files, worker
from sweeps.running.departures import warn_of_departures
from sweeps.running.ledger import Ledger
from sweeps.running.stopping import exit_status_for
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
        self, source: str, folder: Path, assignments: Sequence[str] = (), is_follow_up: bool = False
    ) -> Conclusion | None:
        """Submits the runs that a study's folder lacks or, if it lacks none, writes the report.

        Args:
            source: The name of a preset or the path of a study file. The follow-up reads it again.
            folder: The study's folder, which all nodes must share.
            assignments: Texts of the form `KEY=VALUE`, as `--set` takes them.
            is_follow_up: Whether this call is the follow-up of an earlier one.

        Returns:
            What came of the study, or None if jobs were submitted or this is a dry run.
        """
        study = load_study(read_document(source, ["studies"]), assignments)
        ledger = Ledger(study, folder)
        if not self.dry_run:
            shell.require("sbatch")
            ledger.claim()
        ledger.update(read_outcomes(folder))
        warn_of_departures(ledger)
        runs = _runs_to_submit(ledger, is_follow_up)
        if not self.dry_run:
            ledger.write_manifest()
        if not runs:
            note("There is nothing to submit.")
            return None if self.dry_run else conclude(ledger)

        log_folder = Path.cwd() if is_remote(folder) else folder
        jobs = []
        for number, run in enumerate(runs, start=1):
            # A dry run gets no ids from Slurm.
            job = self._submit_run(run, ledger.folder_of(run), log_folder) or f"JOB{number}"
            note(f"{job}: {run.name}, lr {run.config.optimizer.lr:g}")
            jobs.append(job)
        self._submit_follow_up(self._follow_up_command(source, folder, assignments), jobs, log_folder)
        return None

    def _submit_run(self, run: Run, run_folder: Path, log_folder: Path) -> str:
        if not self.dry_run and not locks.is_locked(run_folder):
            run_files.announce(run, run_folder)
        options = [f"--nodes={self.nodes}", "--ntasks-per-node=1", "--requeue", f"--signal=TERM@{SECONDS_TO_SAVE}"]
        return self._sbatch(run_folder.name, log_folder, options, self._run_script(run_folder))

    def _run_script(self, run_folder: Path) -> str:
        """A run that is told to stop, as at the time limit, saves and goes back into the queue."""
        lines = ["#!/bin/bash"]
        command = [*worker.COMMAND, "job", str(run_folder)]
        if self.nodes > 1:
            first_node = '$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)'
            lines.append(f'export {hosts.COORDINATOR}="{first_node}:$((20000 + SLURM_JOB_ID % 10000))"')
            lines.append(f"export {hosts.PROCESSES}={self.nodes}")
            # SLURM_PROCID exists only inside each task, so a shell there has to read it.
            command = ["bash", "-c", f'{hosts.PROCESS_ID}=$SLURM_PROCID exec "$@"', "bash", *command]
        lines += [
            f"srun {shlex.join(command)}",
            "status=$?",
            f'if [ $status -eq {exit_status_for(signal.SIGTERM)} ]; then scontrol requeue "$SLURM_JOB_ID"; fi',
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


def _runs_to_submit(ledger: Ledger, is_follow_up: bool) -> list[Run]:
    by_identity = {run.identity: run for run in ledger.tuning.trials + ledger.settled_runs()}
    runs = [run for run in by_identity.values() if not ledger.is_done(run)]
    if is_follow_up:
        # Only what has never had a job, or a run that always fails would come back for ever.
        return [run for run in runs if not ledger.is_announced(run)]
    return runs
