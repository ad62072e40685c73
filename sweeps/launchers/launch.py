"""`attnres launch`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from attnres_jax import records
from attnres_jax.base.errors import UserError
from sweeps.running.sweep import conclude
from sweeps.cli.output import note
from sweeps.launchers import shell
from sweeps.launchers.slurm import Slurm
from sweeps.launchers.tpu import LOG, TpuVm
from sweeps.planning.layering import read_document
from sweeps.planning.study import load_study
from sweeps.running.ledger import Ledger


def slurm(source: str, out: str, assignments: Sequence[str], cluster: Slurm, is_follow_up: bool) -> int:
    study, folder = load_study(read_document(source, ["studies"]), assignments), records.locate(out)
    ledger, outcomes = Ledger(study, folder), records.read_outcomes(folder)
    if not cluster.dry_run:
        shell.require("sbatch")
        ledger.claim()
    ledger.update(outcomes)
    wanted = {run.identity: run for run in [*ledger.tuning.trials, *ledger.reported()] if run}.values()
    # A follow-up submits only what has never had a job, or a run that always fails would come back for ever.
    runs = [
        run
        for run in wanted
        if not ledger.is_done(run) and not (is_follow_up and ledger.folder_of(run).name in outcomes)
    ]
    if not cluster.dry_run:
        ledger.write_manifest()
    if not runs:
        note("There is nothing to submit.")
        return 0 if cluster.dry_run else conclude(ledger, is_leader=True)
    again = [sys.executable, "-P", "-m", "sweeps", "launch", "slurm", source, f"--out={folder}", "--follow-up"]
    options = [f"--nodes={cluster.nodes}", *(f"--sbatch={option}" for option in cluster.options)]
    cluster.submit(ledger, runs, [*again, *options, *(f"--set={one}" for one in assignments)])
    return 0


def tpu(source: str, out: str, assignments: Sequence[str], machine: TpuVm) -> int:
    study = load_study(read_document(source, ["studies"]), assignments, need_corpus=False)
    if not out.startswith(("gs://", "/")):
        raise UserError("--out must be a gs:// folder, or an absolute path that all workers share.")
    if not machine.dry_run:
        shell.require("gcloud")
    plugins = sorted({Path(plugin) for run in study.cells.values() for plugin in run.config.plugins})
    files = [Path(source).absolute(), *plugins] if Path(source).is_file() else plugins
    if any(plugin.parent != files[0].parent for plugin in plugins):
        raise UserError("Plugins are copied beside the study file, so they must stand beside it here.")
    machine.start(
        f"./{Path(source).name}" if Path(source).is_file() else source,
        files,
        [f"--out={out}", *(f"--set={one}" for one in assignments)],
    )
    if not machine.dry_run:
        note(f"Started. Each worker logs to ~/{LOG}; `attnres status {out}` shows progress.")
    return 0
