"""The `attnres` command: which subcommands it has, and how an error ends it.

A subcommand's module imports JAX and pandas only inside its function. So `--help` answers at once, and `fit` and
`status` never load JAX.
"""

import importlib.metadata
import sys
from typing import Annotated

import typer

from attnres_jax.base.buckets import naming_refusals
from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import note
from sweeps.cli import benchmarking, fitting, inspecting, launching, planning, preparing, training
from sweeps.process.startup import spare_the_collector

app = typer.Typer(
    help="Scaling-law studies of residual connections.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(training.sweep)
app.command()(training.train)
app.command()(training.status)
app.command()(training.clean)
app.command()(planning.design)
app.command()(planning.plan)
app.command()(fitting.fit)
app.command()(fitting.publish)
app.command()(preparing.prepare)
app.command()(preparing.check)
app.command()(preparing.doctor)
app.command()(inspecting.evaluate)
app.command()(inspecting.generate)
app.command("import")(inspecting.import_)
app.command()(inspecting.export)
app.command()(inspecting.inspect)
app.command()(inspecting.collapse)

bench_group = typer.Typer(help="Measure speed and memory.", no_args_is_help=True, rich_markup_mode=None)
bench_group.command()(benchmarking.mixing)
bench_group.command()(benchmarking.decode)
bench_group.command("sweep")(benchmarking.bench_sweep)
app.add_typer(bench_group, name="bench")

launch_group = typer.Typer(help="Start a sweep on a cluster.", no_args_is_help=True, rich_markup_mode=None)
launch_group.command()(launching.slurm)
launch_group.command()(launching.tpu)
launch_group.command()(launching.jobset)
app.add_typer(launch_group, name="launch")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(importlib.metadata.version("attnres-jax"))
        raise typer.Exit


@app.callback()
def _options_of_attnres(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Declares the options that stand before a subcommand."""


def main() -> None:
    """Runs the command line. A user's mistake ends it with one message and status 2, and a failing disk with 1."""
    spare_the_collector()
    try:
        with naming_refusals():
            app()
    except (UserError, PermissionError, NotADirectoryError, IsADirectoryError) as error:
        note(f"error: {error}")
        sys.exit(2)
    except OSError as error:
        note(f"error: {error}")
        sys.exit(1)
