"""The command `attnres plan`."""

from typing import TYPE_CHECKING, Annotated

import typer

from sweeps.cli.options import Assignments, Json, Preset
from sweeps.cli.output import print_json, print_table

if TYPE_CHECKING:
    from sweeps.planning.plan import Plan, PlanEntry
    from sweeps.planning.target_fit import TargetFit

_MIB = 2**20
_GIB = 2**30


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
    from sweeps.planning.layering import read_document
    from sweeps.planning.plan import make_plan

    planned = make_plan(read_document(source, ["studies", "runs"]), assignments or [], target, utilisation)
    if as_json:
        print_json(planned.to_json())
        return
    if planned.description:
        print(planned.description.strip(), end="\n\n")
    header = ["size", "variant", "seed", "params", "all params", "tokens", "steps", "FLOPs", "epochs"]
    print_table("Runs", header, [_run_row(run) for run in planned.runs])
    if target:
        _print_fits(planned, target, utilisation)
    runs = "1 run" if len(planned.runs) == 1 else f"{len(planned.runs)} runs"
    trials = f" and at least {len(planned.trials)} LR trials" if planned.trials else ""
    print(f"{runs}{trials}: {planned.total_flops:.3g} FLOPs. params: activated, without embedding and head.")


def _run_row(run: "PlanEntry") -> list[object]:
    counts = [f"{count:,}" for count in (run.params, run.total_params, run.tokens, run.steps)]
    epochs = "?" if run.epochs is None else f"{run.epochs:.3f}"
    return [run.size, run.variant, run.seed, *counts, f"{run.flops:.3e}", epochs]


def _print_fits(planned: "Plan", target: str, utilisation: float) -> None:
    """Prints a row for each size and variant, whose seeds share one fit."""
    fits = {(run.size, run.variant): run.target for run in planned.runs if run.target is not None}
    header = ["size", "variant", "mesh", "GiB per chip", "fits", "pipeline", f"chip-hours at {utilisation:.0%}"]
    rows = [[size, variant, *_fit_row(fit)] for (size, variant), fit in fits.items()]
    print_table(f"Compiled for {target}, not run", header, rows)


def _fit_row(fit: "TargetFit") -> list[str]:
    mesh = ", ".join(f"{axis} {size}" for axis, size in fit.mesh.items() if size > 1)
    if fit.bytes_per_chip:
        needed = f"{fit.bytes_per_chip / _GIB:.1f}"
    else:
        needed = f"over {max(fit.state_bytes, fit.chip_bytes) / _GIB:.1f}"
    verdict = "yes" if fit.fits else f"no: {fit.advice}"
    pipeline = "-"
    if fit.pipeline is not None:
        pipeline = f"{fit.pipeline.bytes_per_chip_and_step / _MIB:,.1f} MiB a step, bubble {fit.pipeline.bubble:.0%}"
    return [mesh, f"{needed} of {fit.chip_bytes / _GIB:.0f}", verdict, pipeline, f"{fit.chip_hours:,.1f}"]
