"""The command `attnres export`."""

from typing import Annotated

import typer

from attnres_jax.base.paths import locate
from sweeps.cli.options import Out, Step, TrustPlugins


def export(
    run: Annotated[str, typer.Argument(metavar="RUN_DIR", help="The folder of a finished run, or any with --step.")],
    out: Out,
    step: Step = None,
    trust_plugins: TrustPlugins = False,
) -> None:
    """Write a run's weights as safetensors, with a config."""
    from attnres_jax.inference import export as exporting
    from attnres_jax.inference.trained import TrainedRun
    from attnres_jax.parallel import runtime

    trained = TrainedRun.open(locate(run), step=step, trust_plugins=trust_plugins)
    runtime.configure()
    folder = locate(out)
    exporting.export(trained, folder)
    print(f"{trained.config.name}, step {trained.step}: {folder / exporting.WEIGHTS_FILE}")
