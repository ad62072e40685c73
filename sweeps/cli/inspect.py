"""The commands `attnres inspect` and `attnres collapse`."""

from typing import Annotated

import typer

from sweeps.cli.options import Json, RunFolders


def inspect(
    runs: RunFolders,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="By default inspection/ in the first run.")] = None,
    tokens: Annotated[int, typer.Option(min=1, help="Validation tokens for the losses.")] = 16_384,
    as_json: Json = False,
) -> None:
    """Depth weights, the mixing matrix, dropped sublayers and rank collapse, from finished runs."""
    from sweeps.cli._inspect import inspect

    raise typer.Exit(inspect(runs, out, tokens, as_json))


def collapse(
    seeds: Annotated[int, typer.Option(min=1, max=500)] = 20,
    layers: Annotated[int, typer.Option(min=1, max=48)] = 12,
    variant: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Schemes to measure. Repeatable.")] = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Write figures and JSON here.")] = None,
    as_json: Json = False,
) -> None:
    """The rank-collapse experiment of Dong et al. on random networks, and on the real schemes."""
    from sweeps.cli._inspect import collapse

    raise typer.Exit(collapse(seeds, layers, variant or [], out, as_json))
