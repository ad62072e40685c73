"""Training on a cluster: `attnres launch slurm`, `tpu` and `jobset`."""

from typing import Annotated

import typer

from attnres_jax.base.messages import note
from attnres_jax.base.paths import locate, offline
from attnres_jax.records.status import UNSTABLE
from sweeps.cli.arguments import Assignments, DryRun, Out, Preset
from sweeps.cli.training import print_conclusion

Environment = Annotated[
    list[str] | None,
    typer.Option("--env", metavar="KEY=VALUE", help="An environment variable for the sweep. Repeatable."),
]
Chip = Annotated[
    str | None, typer.Option(metavar="NAME", help="The kind of GPU, such as h100, for the checks and the cost.")
]
Doctor = Annotated[
    bool, typer.Option("--doctor", help="Check one worker's devices, the folder and the corpus, and train no study.")
]
Force = Annotated[
    bool, typer.Option("--force", help="Launch even if a size may not fit, or pods may not find the corpus.")
]

# That of a Kubernetes label or annotation.
_KEY = r"[\w./-]+"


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
    follow_up_sbatch: Annotated[
        list[str] | None,
        typer.Option(metavar="OPTION", help="The same for the job that tunes and reports, on no GPU. Repeatable."),
    ] = None,
    chip: Chip = None,
    force: Force = False,
    dry_run: DryRun = False,
    follow_up: Annotated[bool, typer.Option("--follow-up", hidden=True)] = False,
    earlier_jobs: Annotated[list[str] | None, typer.Option("--earlier-job", hidden=True)] = None,
) -> None:
    """Submit a job for each run that is missing, and one for the report."""
    from sweeps.launchers.slurm import Slurm

    cluster = Slurm(nodes, sbatch or [], dry_run, workers, follow_up_sbatch or [], chip, force)
    folder = locate(out, check_bucket=not dry_run)
    conclusion = cluster.launch(study, folder, assignments or [], follow_up, earlier_jobs or [])
    if conclusion is not None:
        # A follow-up has done its job if only the runs' own settings have kept them from finishing.
        is_done = follow_up and set(conclusion.unfinished) <= set(UNSTABLE)
        print_conclusion(conclusion, may_fail=not is_done)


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
    doctor: Doctor = False,
    force: Force = False,
    dry_run: DryRun = False,
) -> None:
    """Start the sweep on every host of a Cloud TPU VM."""
    from sweeps.launchers.scheduler import parse_environment
    from sweeps.launchers.tpu_vm import LOG, TpuVm

    variables = parse_environment(environment or [])
    machine = TpuVm(name, zone, project, executable, dry_run, variables, internal_ip, tunnel, doctor, force)
    with offline(dry_run):
        machine.launch(study, out, assignments or [])
    if not dry_run and not doctor:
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
    chips_per_host: Annotated[
        int | None, typer.Option(min=1, help="The TPU chips of each node: 4 for a v5e-8 or v6e-8 on two hosts.")
    ] = None,
    gpus: Annotated[int | None, typer.Option(min=1, help="The GPUs of each node.")] = None,
    chip: Chip = None,
    nodes: Annotated[int, typer.Option(min=1, help="The nodes of each JobSet.")] = 1,
    service_account: Annotated[
        str | None, typer.Option(help="The Kubernetes service account that may use the bucket.")
    ] = None,
    node_labels: Annotated[
        list[str] | None,
        typer.Option("--node-selector", metavar="KEY=VALUE", help="A label that the nodes must have. Repeatable."),
    ] = None,
    labels: Annotated[
        list[str] | None,
        typer.Option("--label", metavar="KEY=VALUE", help="A label of the JobSets, such as Kueue's. Repeatable."),
    ] = None,
    annotations: Annotated[
        list[str] | None,
        typer.Option("--annotation", metavar="KEY=VALUE", help="An annotation of the pods. Repeatable."),
    ] = None,
    volumes: Annotated[
        list[str] | None, typer.Option("--volume", metavar="CLAIM=PATH", help="Mount a volume claim. Repeatable.")
    ] = None,
    environment: Environment = None,
    assignments: Assignments = None,
    doctor: Doctor = False,
    force: Force = False,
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
        chips_per_host=chips_per_host,
        gpus=gpus,
        chip=chip,
        nodes=nodes,
        service_account=service_account,
        node_selector=parse_pairs("--node-selector", node_labels or [], _KEY),
        labels=parse_pairs("--label", labels or [], _KEY),
        annotations=parse_pairs("--annotation", annotations or [], _KEY),
        volumes=parse_pairs("--volume", volumes or [], key_pattern=r"[a-z0-9.-]+"),
        environment=parse_environment(environment or []),
        doctor=doctor,
        force=force,
        dry_run=dry_run,
    )
    with offline(dry_run):
        cluster.launch(study, out, assignments or [])
