"""Slurm: a job per run, and one that follows them to submit what tuning calls for next, or to report."""

import dataclasses
import shlex
from collections.abc import Sequence
from pathlib import Path

from attnres_jax.parallel import hosts
from sweeps.cli.output import note
from sweeps.launchers import shell
from sweeps.planning.runs import Run
from sweeps.running import execution, locks, worker
from sweeps.running.ledger import Ledger

SECONDS_TO_SAVE = 180
_STOPPED = 143


@dataclasses.dataclass(frozen=True)
class Slurm:
    nodes: int
    options: Sequence[str]  # For sbatch, as they are.
    dry_run: bool

    def submit(self, ledger: Ledger, runs: Sequence[Run], follow_up: Sequence[str]) -> None:
        logs = Path.cwd() if "://" in str(ledger.folder) else ledger.folder
        jobs: list[str] = []
        for run in runs:
            folder = ledger.folder_of(run)
            if not self.dry_run and not locks.is_locked(folder):
                execution.announce(run, folder)
            options = [f"--nodes={self.nodes}", "--ntasks-per-node=1", "--requeue", f"--signal=TERM@{SECONDS_TO_SAVE}"]
            jobs.append(self._sbatch(folder.name, logs, options, self._script(folder)) or f"JOB{len(jobs) + 1}")
            note(f"{jobs[-1]}: {run.name}, lr {run.config.optimizer.lr:g}")
        self._sbatch(
            "attnres-follow-up",
            logs,
            ["--nodes=1", f"--dependency=afterany:{':'.join(jobs)}"],
            f"#!/bin/bash\nexec {shlex.join(follow_up)}\n",
        )

    def _sbatch(self, name: str, logs: Path, options: Sequence[str], script: str) -> str:
        log = f"{str(logs).replace('%', '%%')}/slurm-%j.log"
        command = ["sbatch", "--parsable", f"--job-name={name}", f"--output={log}", "--open-mode=append"]
        return shell.run([*command, *self.options, *options], self.dry_run, script).strip().partition(";")[0]

    def _script(self, folder: Path) -> str:
        """A run that is told to stop, as at the time limit, saves and goes back into the queue."""
        lines = ["#!/bin/bash"]
        command = [*worker.COMMAND, "job", str(folder)]
        if self.nodes > 1:
            first_node = '$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)'
            lines.append(f'export {hosts.COORDINATOR}="{first_node}:$((20000 + SLURM_JOB_ID % 10000))"')
            lines.append(f"export {hosts.PROCESSES}={self.nodes}")
            command = ["bash", "-c", f'{hosts.PROCESS_ID}=$SLURM_PROCID exec "$@"', "bash", *command]
        lines += [
            f"srun {shlex.join(command)}",
            "status=$?",
            f'if [ $status -eq {_STOPPED} ]; then scontrol requeue "$SLURM_JOB_ID"; fi',
            "exit $status",
        ]
        return "\n".join(lines) + "\n"
