"""The arguments and options that several commands share."""

from collections.abc import Sequence
from typing import Annotated

import typer

from attnres_jax.base.errors import UserError

Out = Annotated[
    str, typer.Option(metavar="DIR", help="The folder to write to: new, empty, or this command's from before.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting by its dotted key. Repeatable."),
]
Verbose = Annotated[bool, typer.Option("--verbose", help="Print all the report's tables and notes.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the commands and change nothing.")]
RunFolders = Annotated[list[str], typer.Argument(metavar="RUN_DIR...", help="Folders of finished runs.")]
Preset = Annotated[str, typer.Argument(help="The name of a preset, or the path of a YAML file.")]
Step = Annotated[int | None, typer.Option(min=0, help="The step of a kept checkpoint. By default the run's last.")]
TrustPlugins = Annotated[
    bool, typer.Option("--trust-plugins", help="Run the plugin code that a run's folder holds, if the run needs it.")
]
FigureWidth = Annotated[
    float, typer.Option(metavar="INCHES", help="The width of the figures. 3.25 fits one column of a paper.")
]
Names = Annotated[
    list[str] | None, typer.Option(metavar="VARIANT=TEXT", help="Show a variant under this name. Repeatable.")
]
Colours = Annotated[
    list[str] | None, typer.Option(metavar="VARIANT=COLOUR", help="Draw a variant in this colour. Repeatable.")
]


def split_pairs(option: str, shape: str, texts: Sequence[str] | None) -> list[tuple[str, str]]:
    """Splits each value of an option at its equals sign. `shape` shows the user what was expected."""
    pairs = []
    for text in texts or []:
        key, _, value = text.partition("=")
        if not value.strip():
            raise UserError(f"{option} expects {shape}, got '{key}'.")
        pairs.append((key.strip(), value.strip()))
    return pairs
