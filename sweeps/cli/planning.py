"""Making a study for a budget, and seeing what one would cost: `attnres design` and `plan`."""

import os
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import note, three_digits
from attnres_jax.base.paths import locate
from sweeps.cli.arguments import Assignments, Json, Preset
from sweeps.cli.output import print_json, print_table

if TYPE_CHECKING:
    from analysis.power import Noise
    from sweeps.placement.plan import Plan, PlanEntry
    from sweeps.placement.schedule import Schedule, Slot
    from sweeps.placement.step_time import StepTime
    from sweeps.placement.target_fit import TargetFit
    from sweeps.placement.utilisation import UtilisationSources

_MIB = 2**20
_GIB = 2**30
_LINE_LENGTH = 100

Utilisation = Annotated[
    float | None, typer.Option(help="The share of peak FLOP/s to assume. By default the pilot's or the backbone's.")
]
Pilot = Annotated[
    str | None, typer.Option(metavar="DIR", help="Take the noise and the utilisation from this smaller study.")
]
NoiseInNats = Annotated[
    float | None,
    typer.Option(metavar="NATS", help="Without a pilot, the standard deviation of a run's loss between seeds."),
]


def design(
    hours: Annotated[float, typer.Option(metavar="H", help="The budget in device-hours: devices times hours.")],
    chip: Annotated[
        str, typer.Option(metavar="NAME", help="The kind of device, such as h100, or cpu for this machine.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The study file to write, which must be new.")],
    devices: Annotated[int, typer.Option(metavar="N", help="How many devices share those hours.")] = 1,
    variant: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A scheme to compare with prenorm. By default block. Repeatable."),
    ] = None,
    plugin: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A file that defines such a scheme. Repeatable.")
    ] = None,
    utilisation: Utilisation = None,
    pilot: Pilot = None,
    noise: NoiseInNats = None,
) -> None:
    """Write a study of five sizes that fits a budget, and say what it could detect."""
    from sweeps.placement.budget import Designer

    out = out.expanduser()
    if out.exists():
        raise UserError(f"{out} exists, and may hold your edits. Choose a new file.")
    sources, expected_noise = _expectations(utilisation, pilot, noise, is_timed=True)
    folder = out.absolute().parent
    plugins = [os.path.relpath(path.expanduser().resolve(), folder.resolve()) for path in plugin or []]
    folder.mkdir(parents=True, exist_ok=True)
    designer = Designer(chip.lower(), devices, folder, sources)
    designed = designer.design(out.stem[:100], hours, variant or [], plugins, expected_noise)
    out.write_text(designed.text, encoding="utf-8")
    print(designed.description, flush=True)
    note(f"Read and edit {out}. Then: attnres sweep {out} --out DIR")


def plan(
    source: Preset,
    assignments: Assignments = None,
    as_json: Json = False,
    target: Annotated[
        str | None, typer.Option(metavar="CHIPS", help="Compile for GPUs or a TPU slice, such as h100-8 or v5e-256.")
    ] = None,
    hlo: Annotated[
        str | None, typer.Option(metavar="DIR", help="Save each program that --target compiles as SIZE-VARIANT.hlo.")
    ] = None,
    devices: Annotated[int | None, typer.Option(metavar="N", help="Show who would run where on N devices.")] = None,
    chip: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The kind of device, such as h100; by default --target's, or v5p. cpu times this machine.",
        ),
    ] = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Count only what this study's folder lacks.")] = None,
    utilisation: Utilisation = None,
    pilot: Pilot = None,
    noise: NoiseInNats = None,
) -> None:
    """List the runs of a study or a run with their parameters, tokens and FLOPs. Trains nothing."""
    from sweeps.placement.plan import make_plan
    from sweeps.planning.layering import read_document

    sources, expected_noise = _expectations(utilisation, pilot, noise, is_timed=bool(devices or target))
    document = read_document(source, ["studies", "runs"])
    folder = None if out is None else locate(out)
    hlo_folder = None if hlo is None else locate(hlo)
    planned = make_plan(
        document,
        assignments or [],
        target,
        sources,
        expected_noise,
        devices=devices,
        chip=chip,
        folder=folder,
        hlo_folder=hlo_folder,
    )
    if as_json:
        print_json(planned.to_json())
        return
    _print_cost(planned)
    if planned.description:
        print(planned.description.strip(), end="\n\n")
    header = ["size", "variant", "seed", "params", "all params", "tokens", "steps", "FLOPs", "epochs"]
    print_table("Runs" if out is None else "Missing runs", header, [_run_row(run) for run in planned.runs])
    if target:
        _print_fits(planned, target)
    if planned.tuned_keys:
        _print_trials(planned)
    print("params: activated, without embedding and head.")
    _print_held_out(planned)
    if planned.schedule is not None and planned.schedule.slots:
        _print_schedule(planned.schedule)


def _expectations(
    utilisation: float | None, pilot: str | None, noise: float | None, is_timed: bool
) -> tuple["UtilisationSources", "Noise | None"]:
    """Returns what the options say of the speed of the runs, and of their noise."""
    from analysis.power import Noise, pilot_noise
    from sweeps.placement.utilisation import UtilisationSources, measure_utilisation

    if pilot is not None and noise is not None:
        raise UserError("Give either --pilot or --noise, not both.")
    measured = measure_utilisation(pilot) if pilot and is_timed else {}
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
    return sources, expected_noise


def _print_trials(planned: "Plan") -> None:
    flops_by_variant: dict[str, list[float]] = {}
    for trial in planned.trials:
        flops_by_variant.setdefault(trial.variant, []).append(trial.flops)
    rows = [[variant, len(flops), f"{sum(flops):.3e}"] for variant, flops in flops_by_variant.items()]
    print_table("The fewest trials", ["variant", "trials", "FLOPs"], rows)
    print(
        f"Tuned: the rate, {', '.join(planned.tuned_keys)}. Each setting that moves, or grid that grows, adds trials."
    )


def _print_cost(planned: "Plan") -> None:
    """Prints what a reader came for: the compute, the time, and what the study could detect."""
    runs = "1 run" if len(planned.runs) == 1 else f"{len(planned.runs)} runs"
    kind = "trials" if planned.tuned_keys else "LR trials"
    trials = f" and at least {len(planned.trials)} {kind}" if planned.trials else ""
    print(f"{runs}{trials}: {planned.total_flops:.3g} FLOPs.")
    if planned.shared_flops:
        print(f"Each trunk is counted once, which saves {planned.shared_flops:.3g} of the FLOPs in the table.")
    if planned.schedule is not None:
        print(textwrap.fill(planned.schedule.describe(), _LINE_LENGTH))
    elif planned.cpu_hours is not None:
        print(f"With a run on each core, this machine would take {_duration(planned.cpu_hours)}, by steps timed here.")
    elif planned.total_flops:
        print(f"At full speed, one H100 would take {_duration(planned.h100_hours)}.")
        print("--devices and --chip give a schedule, and --chip cpu times this machine.")
    if planned.forecast is not None:
        print(textwrap.fill(planned.forecast.describe(), _LINE_LENGTH))
    print()


def _duration(hours: float) -> str:
    if hours >= 1:
        return f"{three_digits(hours)} hours"
    return f"{60 * hours:.2g} minutes" if hours >= 1 / 60 else "under a minute"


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
    steps = {cell: fit.step for cell, fit in fits.items() if fit.step is not None}
    if steps:
        _print_steps(steps)


def _print_steps(steps: Mapping[tuple[str, str], "StepTime"]) -> None:
    parts = list(dict.fromkeys(part for step in steps.values() for part in step.seconds_by_part))
    rows = [[part, *(f"{1e3 * step.seconds_by_part.get(part, 0):,.1f}" for step in steps.values())] for part in parts]
    rows.append(["whole step", *(f"{1e3 * step.seconds:,.1f}" for step in steps.values())])
    rows.append(["(launches)", *(f"{step.launches:,}" for step in steps.values())])
    rows.append(["(GB sent)", *(f"{step.collective_bytes / 1e9:,.1f}" for step in steps.values())])
    print_table("Estimated milliseconds a step", ["part", *(" ".join(cell) for cell in steps)], rows)
    left_out = dict.fromkeys(what for step in steps.values() for what in step.uncosted)
    caveat = "These are estimates at the rates of good kernels, and a real step is slower."
    print(textwrap.fill(caveat + (f" They leave out: {'; '.join(left_out)}." if left_out else ""), _LINE_LENGTH))


def _fit_row(fit: "TargetFit") -> list[str]:
    mesh = _describe_mesh(fit.mesh)
    if fit.bytes_per_chip:
        needed = f"{fit.bytes_per_chip / _GIB:.1f}"
    else:
        needed = f"over {max(fit.state_bytes, fit.chip_bytes) / _GIB:.1f}"
    verdict = "yes" if fit.fits else f"no. {fit.advice}"
    pipeline = "-"
    if fit.pipeline is not None:
        pipeline = f"{fit.pipeline.bytes_per_chip_and_step / _MIB:,.1f} MiB a step, bubble {fit.pipeline.bubble:.0%}"
    memory = f"{needed} of {fit.chip_bytes / _GIB:.0f}"
    return [mesh, str(fit.accumulate), memory, verdict, pipeline, f"{fit.chip_hours:,.1f} at {fit.utilisation:.0%}"]


def _print_schedule(schedule: "Schedule") -> None:
    """Prints the layout of each size, then where and when each run trains."""
    print()
    layouts = dict.fromkeys(_layout_row(slot) for slot in schedule.slots)
    print_table("Layouts", ["size", "kind", "devices", "mesh", "parts", "padded rows", "GiB per device"], layouts)
    header = ["size", "kind", "variant", "seed", "worker", "devices", "from hour", "to hour"]
    print_table("Who runs where", header, [_slot_row(slot) for slot in schedule.slots])


def _describe_mesh(mesh: Mapping[str, int]) -> str:
    """Names the axes of a mesh that have more than one device."""
    return ", ".join(f"{axis} {size}" for axis, size in mesh.items() if size > 1) or "-"


def _layout_row(slot: "Slot") -> tuple[object, ...]:
    memory = f"about {slot.estimated_bytes / _GIB:.0f}" + ("" if slot.is_likely_to_fit else ": may not fit")
    return slot.size, slot.kind, slot.devices, _describe_mesh(slot.mesh), slot.accumulate, slot.padded_rows, memory


def _slot_row(slot: "Slot") -> list[object]:
    last_device = slot.first_device + slot.devices - 1
    devices = f"{slot.first_device} to {last_device}" if slot.devices > 1 else slot.first_device
    hours = [three_digits(slot.start_hours), three_digits(slot.end_hours)]
    return [slot.size, slot.kind, slot.variant, slot.seed, slot.worker, devices, *hours]
