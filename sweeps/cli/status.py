"""The command `attnres status`."""

from typing import Annotated

import typer

from sweeps.cli.options import Json


def status(folder: Annotated[str, typer.Argument(help="A study's or a run's folder.")], as_json: Json = False) -> None:
    """Show how far each run has come."""
    from sweeps.running.progress import status

    raise typer.Exit(status(folder, as_json))
