"""The command `attnres sweep`."""

from typing import TYPE_CHECKING, Annotated

import typer

from attnres_jax.base.messages import note
from attnres_jax.base.paths import locate
from sweeps.cli.fit import show
from sweeps.cli.options import Assignments, Out, Preset
from sweeps.cli.signals import stop_on_signals
from sweeps.process.startup import outlive_terminal

if TYPE_CHECKING:
    from sweeps.running.sweep import Conclusion


def sweep(
    study: Preset,
    out: Out,
    assignments: Assignments = None,
    jobs: Annotated[
        str | None, typer.Option(metavar="N|auto", help="How many runs train at once. By default the study's `jobs`.")
    ] = None,
) -> None:
    """Train the runs of a study that are missing, then fit and report."""
    # This comes before the slow imports, during which the terminal could go too.
    outlive_terminal()

    from sweeps.planning.layering import read_document
    from sweeps.planning.study import load_study
    from sweeps.process.resource_errors import naming_full_disk
    from sweeps.running.sweep import sweep

    assignments = list(assignments or [])
    if jobs is not None:
        assignments.append(f"jobs={jobs}")
    loaded = load_study(read_document(study, ["studies"]), assignments)
    with stop_on_signals() as stop, naming_full_disk(locate(out)):
        conclusion = sweep(loaded, locate(out), stop)
    print_conclusion(conclusion)


def print_conclusion(conclusion: "Conclusion") -> None:
    """Prints what came of a sweep, and ends the command with status 1 unless every reported run finished."""
    if conclusion.result is not None:
        show(conclusion.result, conclusion.page)
    if conclusion.unfinished:
        note(f"error: {conclusion.describe_unfinished()}")
        raise typer.Exit(1)
