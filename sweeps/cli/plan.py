"""The command `attnres plan`."""

from typing import Annotated

import typer

from sweeps.cli.options import Assignments, Json, Preset


def plan(
    source: Preset,
    assignments: Assignments = None,
    as_json: Json = False,
    target: Annotated[
        str | None, typer.Option(metavar="SLICE", help="Compile for a TPU slice, such as v5e-256.")
    ] = None,
    utilisation: Annotated[float, typer.Option(help="The share of peak FLOP/s that chip-hours assume.")] = 0.4,
) -> None:
    """List the runs of a study or a run with their parameters, tokens and FLOPs. Trains nothing."""
    from sweeps.planning.plan import plan

    raise typer.Exit(plan(source, assignments or [], as_json, target, utilisation))
