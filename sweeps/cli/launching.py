"""Training on a cluster: `attnres launch slurm`, `tpu` and `jobset`."""

from typing import Annotated

import typer

from attnres_jax.base.messages import note
from attnres_jax.base.paths import locate
from sweeps.cli.arguments import Assignments, DryRun, Out, Preset
from sweeps.cli.training import print_conclusion

Environment = Annotated[
    list[str] | None,
    typer.Option("--env", metavar="KEY=VALUE", help="An environment variable for the sweep. Repeatable."),
]


def slurm(
    study: Preset,
    out: Out,
    assignments: Assignments = None,
    nodes: Annotated[int, typer.Option(min=1, help="The nodes of each job.")] = 1,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Submit so many jobs that share the runs, and not a job for each run.")
    ] = None,
    sbatch: Annotated[
        list[str] | None,
        typer.Option(metavar="OPTION", help="Pass an option on to sbatch, as in --sbatch=--time=60. Repeatable."),
    ] = None,
    dry_run: DryRun = False,
    follow_up: Annotated[bool, typer.Option("--follow-up", hidden=True)] = False,
    earlier_jobs: Annotated[list[str] | None, typer.Option("--earlier-job", hidden=True)] = None,
) -> None:
    """Submit a job for each run that is missing, and one for the report."""
    from sweeps.launchers.slurm import Slurm

    cluster = Slurm(nodes, sbatch or [], dry_run, workers)
    conclusion = cluster.launch(study, locate(out), assignments or [], follow_up, earlier_jobs or [])
    if conclusion is not None:
        print_conclusion(conclusion)


def tpu(
    study: Preset,
    out: Out,
    name: Annotated[str, typer.Option(help="The name of the TPU VM.")],
    zone: Annotated[str, typer.Option(help="The zone of the TPU VM.")],
    project: Annotated[str | None, typer.Option(help="The Google Cloud project. By default that of gcloud.")] = None,
    executable: Annotated[str, typer.Option(help="Where attnres is on the hosts.")] = "attnres",
    environment: Environment = None,
    internal_ip: Annotated[bool, typer.Option("--internal-ip", help="Connect to internal addresses.")] = False,
    tunnel: Annotated[bool, typer.Option("--tunnel-through-iap", help="Connect through Identity-Aware Proxy.")] = False,
    assignments: Assignments = None,
    dry_run: DryRun = False,
) -> None:
    """Start the sweep on every host of a Cloud TPU VM."""
    from sweeps.launchers.scheduler import parse_environment
    from sweeps.launchers.tpu_vm import LOG, TpuVm

    machine = TpuVm(name, zone, project, executable, dry_run, parse_environment(environment or []), internal_ip, tunnel)
    machine.launch(study, out, assignments or [])
    if not dry_run:
        note(f"Started. Each host logs to ~/{LOG}; `attnres status {out}` shows progress.")


def jobset(
    study: Preset,
    out: Out,
    image: Annotated[str | None, typer.Option(help="A container image that has attnres installed.")] = None,
    name: Annotated[str, typer.Option(help="What the names of the Kubernetes objects start with.")] = "attnres",
    workers: Annotated[
        int, typer.Option(min=1, max=1000, help="How many JobSets share the runs, each on its own slice or nodes.")
    ] = 1,
    tpu: Annotated[
        str | None, typer.Option(metavar="SLICE", help="The TPU slice of each JobSet, such as v5p-64.")
    ] = None,
    gpus: Annotated[int | None, typer.Option(min=1, help="The GPUs of each node.")] = None,
    nodes: Annotated[int, typer.Option(min=1, help="The nodes of each JobSet.")] = 1,
    service_account: Annotated[
        str | None, typer.Option(help="The Kubernetes service account that may use the bucket.")
    ] = None,
    labels: Annotated[
        list[str] | None,
        typer.Option("--node-selector", metavar="KEY=VALUE", help="A label that the nodes must have. Repeatable."),
    ] = None,
    volumes: Annotated[
        list[str] | None, typer.Option("--volume", metavar="CLAIM=PATH", help="Mount a volume claim. Repeatable.")
    ] = None,
    environment: Environment = None,
    assignments: Assignments = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the manifests and change nothing.")] = False,
) -> None:
    """Start JobSets on Kubernetes that share the study's runs."""
    from sweeps.launchers.jobset import JobSets
    from sweeps.launchers.scheduler import parse_environment, parse_pairs

    cluster = JobSets(
        image=image,
        name=name,
        workers=workers,
        tpu=tpu,
        gpus=gpus,
        nodes=nodes,
        service_account=service_account,
        node_selector=parse_pairs("--node-selector", labels or [], key_pattern=r"[\w./-]+"),
        volumes=parse_pairs("--volume", volumes or [], key_pattern=r"[a-z0-9.-]+"),
        environment=parse_environment(environment or []),
        dry_run=dry_run,
    )
    cluster.launch(study, out, assignments or [])
