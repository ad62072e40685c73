"""Training on this machine, and looking after the folder: `attnres sweep`, `train`, `status` and `clean`."""

import collections
import contextlib
import datetime
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import rich.filesize
import typer

from attnres_jax.base.messages import note, warn
from attnres_jax.base.paths import locate
from attnres_jax.records.status import Status
from sweeps.cli.arguments import Assignments, Json, Out, Preset, Verbose
from sweeps.cli.fitting import show
from sweeps.cli.output import print_json, print_table
from sweeps.process.startup import outlive_terminal
from sweeps.process.stop_request import StoppedError, StopRequest

if TYPE_CHECKING:
    from sweeps.folders.study_status import RunProgress
    from sweeps.running.sweep import Conclusion


def sweep(
    study: Preset,
    out: Out,
    assignments: Assignments = None,
    jobs: Annotated[
        str | None, typer.Option(metavar="N|auto", help="How many runs train at once. By default the study's `jobs`.")
    ] = None,
    verbose: Verbose = False,
) -> None:
    """Train the runs of a study that are missing, then fit and report."""
    # This comes before the slow imports, during which the terminal could go too.
    outlive_terminal()

    from sweeps.folders.run_claim import launch_time
    from sweeps.planning.layering import read_document
    from sweeps.planning.study import load_study
    from sweeps.process.resource_errors import naming_full_disk
    from sweeps.running.sweep import sweep

    assignments = list(assignments or [])
    if jobs is not None:
        assignments.append(f"jobs={jobs}")
    loaded = load_study(read_document(study, ["studies"]), assignments)
    with _stop_on_signals() as stop, naming_full_disk(locate(out)):
        conclusion = sweep(loaded, locate(out), stop)
    # A scheduler would answer a failure with a restart, which would find nothing to do.
    print_conclusion(conclusion, verbose, may_fail=launch_time() is None)


def print_conclusion(conclusion: "Conclusion", verbose: bool = False, may_fail: bool = True) -> None:
    """Prints what came of a sweep. If it `may_fail`, the command ends with status 1 unless every run finished."""
    if conclusion.result is not None:
        show(conclusion.result, conclusion.page, verbose=verbose)
    if conclusion.unfinished and may_fail:
        note(f"error: {conclusion.describe_unfinished()}")
        raise typer.Exit(1)
    if conclusion.unfinished:
        warn(conclusion.describe_unfinished())


def train(
    run: Preset,
    out: Out,
    assignments: Assignments = None,
    cpu_devices: Annotated[int | None, typer.Option(metavar="N", help="Split the CPU into N devices.")] = None,
) -> None:
    """Train one run, or resume it."""
    outlive_terminal()

    from attnres_jax.parallel import runtime
    from sweeps.folders.run_files import describe_ending
    from sweeps.planning.layering import read_document
    from sweeps.planning.runs import load_run
    from sweeps.running.plugin_check import check_plugins
    from sweeps.running.revisions import Revisions
    from sweeps.running.scoring import Scored
    from sweeps.running.single_run import train_run
    from sweeps.running.watchdog import ending_if_hung

    loaded = load_run(read_document(run, ["runs"]), assignments or [])
    folder = locate(out)
    with _stop_on_signals() as stop:

        def say_hung(description: str) -> int:
            note(str(StoppedError([description])))
            return stop.exit_status

        check_plugins([loaded], stop)
        loaded = Revisions([folder], stop).assign(loaded)
        # This comes after our handlers are set, since in a group of hosts JAX must take SIGTERM over.
        runtime.configure(cpu_devices)
        with ending_if_hung(loaded, folder, stop, say_hung):
            ending = train_run(loaded, folder, stop)
    if ending.was_already_done and ending.result.status == Status.FINISHED and loaded.config.data.eval_corpora:
        Scored.of([(str(folder), loaded.config.data.eval_corpora)]).warn_of_failures()
    if ending.was_already_done:
        note("This run is already done.")
    print(f"{loaded.name}: {describe_ending(ending.result)}")
    if ending.result.status != Status.FINISHED:
        raise typer.Exit(1)


def status(
    folder: Annotated[str, typer.Argument(help="A study's or a run's folder.")],
    as_json: Json = False,
    verify: Annotated[bool, typer.Option("--verify", help="Check all final weights, however long it takes.")] = False,
) -> None:
    """Show how far each run has come."""
    from sweeps.folders.study_status import read_progress

    location = locate(folder)
    progress = read_progress(location, verify_all=verify)
    for run in progress.runs:
        if run.damage:
            warn(run.damage)
    if as_json:
        print_json(progress.to_json())
        return
    tuned = list(dict.fromkeys(key for run in progress.runs for key in run.settings))
    header = ["kind", "size", "variant", "seed", "lr", *tuned, "status", "step", "last step", "time left", "val loss"]
    print_table(str(location), header, [_row(run, tuned) for run in progress.runs])
    counts = collections.Counter(run.status for run in progress.runs)
    summary = ", ".join(f"{count} {name}" for name, count in counts.items())
    print(f"{summary}; {progress.share_done:.0%} of the FLOPs.")
    if progress.unverified:
        note(f"The final weights of {progress.unverified} run(s) were not checked, to save time. --verify does that.")


def _row(run: "RunProgress", tuned: list[str]) -> list[object]:
    point = ["untuned" if run.lr is None else f"{run.lr:g}", *(run.settings.get(key, "") for key in tuned)]
    status = f"{run.status}, weights unusable" if run.damage else run.status
    age = "" if run.seconds_since_step is None else f"{_duration(run.seconds_since_step)} ago"
    left = "" if run.seconds_left is None else _duration(run.seconds_left)
    loss = "" if run.loss is None else f"{run.loss:.4f} in training"
    ending = run.error or (loss if run.val_loss is None else f"{run.val_loss:.4f}")
    return [run.kind, run.size, run.variant, run.seed, *point, status, f"{run.step}/{run.steps}", age, left, ending]


def _duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def clean(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A study's or a run's folder.")],
    yes: Annotated[bool, typer.Option("--yes", help="Remove what is listed. Without it nothing changes.")] = False,
) -> None:
    """List the optimizer states and older checkpoints of ended runs, and with --yes remove them."""
    from sweeps.folders.cleaning import carry_out, plan_cleaning

    if yes:
        from attnres_jax.parallel import runtime

        runtime.configure(cpu_devices=1)  # Checking weights must not take an accelerator from a sweep.
    location = locate(folder)
    rows = []
    total_bytes = 0
    for removal in plan_cleaning(location):
        sizes = removal.sizes()
        if yes and not carry_out(removal):
            continue
        rows += [[path.relative_to(location), rich.filesize.decimal(size)] for path, size in sizes.items()]
        total_bytes += sum(sizes.values())

    if not rows:
        print("There is nothing to remove.")
        return
    print_table(str(location), ["removed" if yes else "would be removed", "size"], rows)
    total = rich.filesize.decimal(total_bytes)
    print(f"Freed {total}." if yes else f"Nothing was changed. Add --yes to free {total}.")


@contextlib.contextmanager
def _stop_on_signals() -> Iterator[StopRequest]:
    """Gives a request that both signals make. If the work in the block stops for it, the command says so and ends."""
    stop = StopRequest.from_signals()
    try:
        yield stop
    except StoppedError as stopped:
        note(str(stopped))
        raise typer.Exit(stop.exit_status) from None
