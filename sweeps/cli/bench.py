"""The commands under `attnres bench`."""

from typing import Annotated

import typer

from attnres_jax.base.errors import UserError
from sweeps.cli.options import Assignments, Json, Preset

Variants = Annotated[list[str] | None, typer.Option("--variant", metavar="NAME", help="Instead of those. Repeatable.")]
Rounds = Annotated[int, typer.Option("--repeats", min=1, help="Timed rounds over all variants.")]


def mixing(
    assignments: Assignments = None,
    variant: Variants = None,
    sublayers: Annotated[list[int] | None, typer.Option(min=2, help="Measure at this depth. Repeatable.")] = None,
    repeats: Rounds = 9,
    target: Annotated[
        str | None, typer.Option(metavar="SLICE", help="Run nothing: estimate for one chip of a slice like v5e-4.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Time the loss and gradient of block, full and block_stacked against prenorm."""
    from sweeps.running.benchmarks import estimate, mixing

    if target and sublayers:
        raise UserError("--target takes one depth. Give it as --set model.blocks=N.")
    if target:
        raise typer.Exit(estimate(assignments or [], variant or ["block"], target, as_json))
    variants = variant or ["block", "full", "block_stacked"]
    raise typer.Exit(mixing(assignments or [], variants, sublayers or [], repeats, as_json))


def decode(
    assignments: Assignments = None,
    variant: Variants = None,
    batch: Annotated[list[int] | None, typer.Option(min=1, help="Instead of 1 and 16. Repeatable.")] = None,
    repeats: Rounds = 101,
    as_json: Json = False,
) -> None:
    """Time a decoded token of block, full and block_stacked against prenorm."""
    from sweeps.running.benchmarks import decode

    variants = variant or ["block", "full", "block_stacked"]
    raise typer.Exit(decode(assignments or [], variants, batch or [1, 16], repeats, as_json))


def bench_sweep(
    study: Preset = "quickstart",
    assignments: Assignments = None,
    steps: Annotated[int, typer.Option(min=2, help="Of each run.")] = 10,
    repeats: Annotated[int, typer.Option(min=1, help="Sweeps with a warm compilation cache.")] = 3,
    as_json: Json = False,
) -> None:
    """Time what a sweep does around its training steps."""
    from sweeps.running.overhead import bench_sweep

    raise typer.Exit(bench_sweep(study, assignments or [], steps, repeats, as_json))
