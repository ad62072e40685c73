"""The commands `attnres launch slurm` and `attnres launch tpu`."""

from typing import Annotated

import typer

from sweeps.cli.options import Assignments, DryRun, Out, Preset


def slurm(
    study: Preset,
    out: Out,
    assignments: Assignments = None,
    nodes: Annotated[int, typer.Option(min=1, help="Per run.")] = 1,
    sbatch: Annotated[
        list[str] | None, typer.Option(metavar="OPTION", help="As in --sbatch=--time=60. Repeatable.")
    ] = None,
    dry_run: DryRun = False,
    follow_up: Annotated[bool, typer.Option("--follow-up", hidden=True)] = False,
) -> None:
    """Submit a job for each run that is missing, and one for the report."""
    from sweeps.launchers.launch import Slurm, slurm

    raise typer.Exit(slurm(study, out, assignments or [], Slurm(nodes, sbatch or [], dry_run), follow_up))


def tpu(
    study: Preset,
    out: Out,
    name: Annotated[str, typer.Option(help="Of the TPU VM.")],
    zone: Annotated[str, typer.Option(help="Of the TPU VM.")],
    project: Annotated[str | None, typer.Option(help="By default that of gcloud.")] = None,
    executable: Annotated[str, typer.Option(help="Where attnres is on the workers.")] = "attnres",
    assignments: Assignments = None,
    dry_run: DryRun = False,
) -> None:
    """Start the sweep on every worker of a Cloud TPU VM."""
    from sweeps.launchers.launch import TpuVm, tpu

    raise typer.Exit(tpu(study, out, assignments or [], TpuVm(name, zone, project, executable, dry_run)))
