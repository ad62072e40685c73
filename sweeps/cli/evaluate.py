"""The command `attnres evaluate`."""

from typing import Annotated

import typer

from sweeps.cli.options import Json, RunFolders


def evaluate(
    runs: RunFolders,
    tasks: Annotated[str, typer.Option(metavar="A,B", help="Tasks of lm-evaluation-harness, or `paper`.")] = "",
    include_path: Annotated[str | None, typer.Option(metavar="DIR", help="A folder of your own tasks.")] = None,
    num_fewshot: Annotated[int | None, typer.Option(min=0, help="By default each task's own.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Examples per task.")] = None,
    batch: Annotated[int, typer.Option(min=1)] = 8,
    run_code: Annotated[bool, typer.Option("--run-code", help="Let tasks execute what the model writes.")] = False,
    as_json: Json = False,
) -> None:
    """Bits per byte and downstream scores of finished runs."""
    from attnres_jax.inference.evaluation import evaluate

    names = [name.strip() for name in tasks.split(",") if name.strip()]
    options = {"num_fewshot": num_fewshot, "limit": limit, "confirm_run_unsafe_code": run_code}
    raise typer.Exit(evaluate(runs, names, include_path, batch, as_json, **options))
