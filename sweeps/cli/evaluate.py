"""The command `attnres evaluate`."""

from typing import Annotated

import typer

from attnres_jax.base.paths import locate
from attnres_jax.records.files import FORMAT
from sweeps.cli.options import Json, RunFolders, TrustPlugins
from sweeps.cli.output import print_json, print_table


def evaluate(
    runs: RunFolders,
    tasks: Annotated[str, typer.Option(metavar="A,B", help="Tasks of lm-evaluation-harness, or `paper`.")] = "",
    include_path: Annotated[str | None, typer.Option(metavar="DIR", help="A folder of your own tasks.")] = None,
    num_fewshot: Annotated[int | None, typer.Option(min=0, help="By default each task's own.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Examples per task.")] = None,
    batch: Annotated[int, typer.Option(min=1)] = 8,
    run_code: Annotated[bool, typer.Option("--run-code", help="Let tasks execute what the model writes.")] = False,
    trust_plugins: TrustPlugins = False,
    as_json: Json = False,
) -> None:
    """Bits per byte and downstream scores of finished runs."""
    from attnres_jax.inference import evaluation
    from attnres_jax.inference.trained import TrainedRun
    from attnres_jax.parallel import runtime

    names = [name.strip() for name in tasks.split(",") if name.strip()]
    trained_runs = [TrainedRun.open(locate(folder), trust_plugins=trust_plugins) for folder in runs]
    runtime.configure()
    found = evaluation.evaluate(
        trained_runs,
        names,
        task_folder=include_path,
        num_fewshot=num_fewshot,
        limit=limit,
        batch=batch,
        run_code=run_code,
    )
    if as_json:
        print_json({"runs": {folder: {"format": FORMAT, **scores.to_json()} for folder, scores in found.runs.items()}})
        return
    for run in trained_runs:
        scores = found.runs[str(run.folder)]
        rows = [[name, f"{value:.4f}"] for name, value in scores.by_name().items()]
        print_table(run.config.name, ["score", "value"], rows)
