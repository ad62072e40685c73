"""The command `attnres sweep`."""

import typer

from sweeps.cli.options import Assignments, Out, Preset


def sweep(study: Preset, out: Out, assignments: Assignments = None) -> None:
    """Train the runs of a study that are missing, then fit and report."""
    from sweeps.running.sweep import sweep

    raise typer.Exit(sweep(study, out, assignments or []))
