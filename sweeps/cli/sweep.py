"""The command `attnres sweep`."""

from typing import TYPE_CHECKING

import typer

from attnres_jax.base.messages import note
from attnres_jax.base.paths import locate
from sweeps.cli.fit import show
from sweeps.cli.options import Assignments, Out, Preset
from sweeps.cli.signals import stop_on_signals

if TYPE_CHECKING:
    from sweeps.running.sweep import Conclusion


def sweep(study: Preset, out: Out, assignments: Assignments = None) -> None:
    """Train the runs of a study that are missing, then fit and report."""
    from sweeps.planning.layering import read_document
    from sweeps.planning.study import load_study
    from sweeps.running.sweep import sweep

    loaded = load_study(read_document(study, ["studies"]), assignments or [])
    with stop_on_signals() as stop:
        conclusion = sweep(loaded, locate(out), stop)
    print_conclusion(conclusion)


def print_conclusion(conclusion: "Conclusion") -> None:
    """Prints what came of a sweep, and ends the command with status 1 unless every reported run finished."""
    if conclusion.result is not None:
        show(conclusion.result, conclusion.page)
    if conclusion.unfinished:
        counts = ", ".join(f"{count} {status}" for status, count in conclusion.unfinished.items())
        note(f"error: not every reported run finished: {counts}. See `attnres status {conclusion.folder}`.")
        raise typer.Exit(1)
