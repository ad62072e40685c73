"""The arguments and options that several commands share."""

from typing import Annotated

import typer

Out = Annotated[str, typer.Option(metavar="DIR", help="The output folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting. Repeatable.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the commands and change nothing.")]
RunFolders = Annotated[list[str], typer.Argument(metavar="RUN_DIR...", help="Folders of finished runs.")]
Preset = Annotated[str, typer.Argument(help="A preset's name or a YAML file.")]
Step = Annotated[int | None, typer.Option(min=0, help="The step of a kept checkpoint. By default the run's last.")]
TrustPlugins = Annotated[
    bool, typer.Option("--trust-plugins", help="Run the plugin code that a run's folder holds, if the run needs it.")
]
