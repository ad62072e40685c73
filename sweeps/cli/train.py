"""The command `attnres train`."""

from typing import Annotated

import typer

from sweeps.cli.options import Assignments, Out, Preset


def train(
    run: Preset,
    out: Out,
    assignments: Assignments = None,
    cpu_devices: Annotated[int | None, typer.Option(metavar="N", help="Split the CPU into N devices.")] = None,
) -> None:
    """Train one run, or resume it."""
    from sweeps.running.single_run import train

    raise typer.Exit(train(run, out, assignments or [], cpu_devices))
