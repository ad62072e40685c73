"""The command `attnres plan`."""

import textwrap
from typing import TYPE_CHECKING, Annotated

import typer

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import note
from attnres_jax.base.paths import locate
from sweeps.cli.options import Assignments, Json, Preset
from sweeps.cli.output import print_json, print_table
from sweeps.cli.schedule import describe_mesh, print_schedule

if TYPE_CHECKING:
    from sweeps.placement.plan import Plan, PlanEntry
    from sweeps.placement.target_fit import TargetFit

_MIB = 2**20
_GIB = 2**30
_LINE_LENGTH = 100


def plan(
    source: Preset,
    assignments: Assignments = None,
    as_json: Json = False,
    target: Annotated[
        str | None, typer.Option(metavar="SLICE", help="Compile for a TPU slice, such as v5e-256.")
    ] = None,
    devices: Annotated[int | None, typer.Option(metavar="N", help="Show who would run where on N devices.")] = None,
    chip: Annotated[
        str | None, typer.Option(metavar="NAME", help="Their kind, such as h100. By default --target's, or v5p.")
    ] = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Count only what this study's folder lacks.")] = None,
    utilisation: Annotated[
        float | None, typer.Option(help="The share of peak FLOP/s to assume. By default the pilot's or the backbone's.")
    ] = None,
    pilot: Annotated[
        str | None, typer.Option(metavar="DIR", help="Take the noise and the utilisation from this smaller study.")
    ] = None,
    noise: Annotated[
        float | None,
        typer.Option(metavar="NATS", help="The same for a stated standard deviation of one run's loss between seeds."),
    ] = None,
) -> None:
    """List the runs of a study or a run with their parameters, tokens and FLOPs. Trains nothing."""
    from analysis.power import Noise, pilot_noise
    from sweeps.placement.plan import make_plan
    from sweeps.placement.utilisation import UtilisationSources, measure_utilisation
    from sweeps.planning.layering import read_document

    if pilot is not None and noise is not None:
        raise UserError("Give either --pilot or --noise, not both.")
    measured = measure_utilisation(pilot) if pilot and (devices or target) else {}
    sources = UtilisationSources(utilisation, measured)
    expected_noise = None
    if pilot is not None:
        try:
            expected_noise = pilot_noise(pilot)
        except UserError as error:
            if not measured:
                raise
            note(f"{error} Only its utilisation is used.")
    elif noise is not None:
        expected_noise = Noise.stated(noise)

    document = read_document(source, ["studies", "runs"])
    folder = None if out is None else locate(out)
    planned = make_plan(
        document, assignments or [], target, sources, expected_noise, devices=devices, chip=chip, folder=folder
    )
    if as_json:
        print_json(planned.to_json())
        return
    if planned.description:
        print(planned.description.strip(), end="\n\n")
    header = ["size", "variant", "seed", "params", "all params", "tokens", "steps", "FLOPs", "epochs"]
    print_table("Runs" if out is None else "Missing runs", header, [_run_row(run) for run in planned.runs])
    if target:
        _print_fits(planned, target)
    if planned.tuned_keys:
        _print_trials(planned)
    _print_total(planned)
    _print_held_out(planned)
    if planned.schedule is not None:
        print_schedule(planned.schedule)
    if planned.forecast is not None:
        print(f"\n{textwrap.fill(planned.forecast.describe(), _LINE_LENGTH)}")


def _print_trials(planned: "Plan") -> None:
    flops_by_variant: dict[str, list[float]] = {}
    for trial in planned.trials:
        flops_by_variant.setdefault(trial.variant, []).append(trial.flops)
    rows = [[variant, len(flops), f"{sum(flops):.3e}"] for variant, flops in flops_by_variant.items()]
    print_table("The fewest trials", ["variant", "trials", "FLOPs"], rows)
    print(
        f"Tuned: the rate, {', '.join(planned.tuned_keys)}. Each setting that moves, or grid that grows, adds trials."
    )


def _print_total(planned: "Plan") -> None:
    runs = "1 run" if len(planned.runs) == 1 else f"{len(planned.runs)} runs"
    kind = "trials" if planned.tuned_keys else "LR trials"
    trials = f" and at least {len(planned.trials)} {kind}" if planned.trials else ""
    print(f"{runs}{trials}: {planned.total_flops:.3g} FLOPs. params: activated, without embedding and head.")
    if planned.shared_flops:
        print(f"Each trunk is counted once, which saves {planned.shared_flops:.3g} of the FLOPs in the table.")


def _print_held_out(planned: "Plan") -> None:
    """Prints a line for each corpus that could be opened. Most studies have one."""
    for tokens, share in dict.fromkeys((run.held_out_tokens, run.held_out_share) for run in planned.runs):
        if tokens is not None and share is not None:
            print(f"Held out for validation: {tokens:,} tokens, {100 * share:.2g}% of the corpus.")


def _run_row(run: "PlanEntry") -> list[object]:
    counts = [f"{count:,}" for count in (run.params, run.total_params, run.tokens, run.steps)]
    epochs = "?" if run.epochs is None else f"{run.epochs:.3f}"
    return [run.size, run.variant, run.seed, *counts, f"{run.flops:.3e}", epochs]


def _print_fits(planned: "Plan", target: str) -> None:
    """Prints a row for each size and variant, whose seeds share one fit."""
    fits = {(run.size, run.variant): run.target for run in planned.runs if run.target is not None}
    header = [
        "size",
        "variant",
        "mesh",
        "parts",
        "GiB per chip",
        "fits",
        "pipeline",
        "estimated chip-hours",
    ]
    rows = [[size, variant, *_fit_row(fit)] for (size, variant), fit in fits.items()]
    print_table(f"Compiled for {target}, not run", header, rows)


def _fit_row(fit: "TargetFit") -> list[str]:
    mesh = describe_mesh(fit.mesh)
    if fit.bytes_per_chip:
        needed = f"{fit.bytes_per_chip / _GIB:.1f}"
    else:
        needed = f"over {max(fit.state_bytes, fit.chip_bytes) / _GIB:.1f}"
    verdict = "yes" if fit.fits else f"no: {fit.advice}"
    pipeline = "-"
    if fit.pipeline is not None:
        pipeline = f"{fit.pipeline.bytes_per_chip_and_step / _MIB:,.1f} MiB a step, bubble {fit.pipeline.bubble:.0%}"
    memory = f"{needed} of {fit.chip_bytes / _GIB:.0f}"
    return [mesh, str(fit.accumulate), memory, verdict, pipeline, f"{fit.chip_hours:,.1f} at {fit.utilisation:.0%}"]
