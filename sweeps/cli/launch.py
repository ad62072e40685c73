"""The commands `attnres launch slurm` and `attnres launch tpu`."""

from typing import Annotated

import typer

from attnres_jax.base.messages import note
from attnres_jax.base.paths import locate
from sweeps.cli.options import Assignments, DryRun, Out, Preset
from sweeps.cli.sweep import print_conclusion


def slurm(
    study: Preset,
    out: Out,
    assignments: Assignments = None,
    nodes: Annotated[int, typer.Option(min=1, help="The nodes of each run.")] = 1,
    sbatch: Annotated[
        list[str] | None, typer.Option(metavar="OPTION", help="As in --sbatch=--time=60. Repeatable.")
    ] = None,
    dry_run: DryRun = False,
    follow_up: Annotated[bool, typer.Option("--follow-up", hidden=True)] = False,
    earlier_jobs: Annotated[list[str] | None, typer.Option("--earlier-job", hidden=True)] = None,
) -> None:
    """Submit a job for each run that is missing, and one for the report."""
    from sweeps.launchers.slurm import Slurm

    cluster = Slurm(nodes, sbatch or [], dry_run)
    conclusion = cluster.launch(study, locate(out), assignments or [], follow_up, earlier_jobs or [])
    if conclusion is not None:
        print_conclusion(conclusion)


def tpu(
    study: Preset,
    out: Out,
    name: Annotated[str, typer.Option(help="The name of the TPU VM.")],
    zone: Annotated[str, typer.Option(help="Its zone.")],
    project: Annotated[str | None, typer.Option(help="Its project, by default that of gcloud.")] = None,
    executable: Annotated[str, typer.Option(help="Where attnres is on the workers.")] = "attnres",
    assignments: Assignments = None,
    dry_run: DryRun = False,
) -> None:
    """Start the sweep on every worker of a Cloud TPU VM."""
    from sweeps.launchers.tpu import LOG, TpuVm

    TpuVm(name, zone, project, executable, dry_run).launch(study, out, assignments or [])
    if not dry_run:
        note(f"Started. Each worker logs to ~/{LOG}; `attnres status {out}` shows progress.")
