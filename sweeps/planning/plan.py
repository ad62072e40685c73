"""`attnres plan`."""

from collections.abc import Sequence

from attnres_jax import records
from attnres_jax.base.errors import UserError
from attnres_jax.parallel import runtime
from attnres_jax.parallel.mesh import mesh_shape
from sweeps.cli.output import note, print_json, print_table, warn
from sweeps.planning.layering import read_document
from sweeps.planning.runs import Run, load_run, repetition_warning
from sweeps.planning.study import load_study
from sweeps.planning.target import check_fit, slice_devices
from sweeps.planning.tuning import tune


def plan(source: str, assignments: Sequence[str], as_json: bool, target: str | None, utilisation: float) -> int:
    document = read_document(source, ["studies", "runs"])
    trials: list[Run] = []
    description = ""
    if document.is_study:
        study = load_study(document, assignments, need_corpus=False)
        runs, trials = study.reported_runs(), tune(study, lambda _: None).trials
        description = study.config.description
    else:
        runs = [load_run(document, assignments, need_corpus=False)]
    warn(repetition_warning(runs))
    for corpus in {run.config.data.corpus for run in runs if run.store is None}:
        warn(f"The corpus {corpus} does not exist yet. Make it with `attnres prepare`.")
    flops = sum(run.account.flops for run in [*runs, *trials])
    fits = _check_target(runs, target, utilisation) if target else {}
    if as_json:
        extra = [{"target": fits[_cell(run)]} if fits else {} for run in runs]
        described = [run.describe() | more for run, more in zip(runs, extra, strict=True)]
        print_json({"runs": described, "trials": [run.describe() for run in trials], "total_flops": flops})
        return 0
    if description:
        print(description.strip(), end="\n\n")
    header = ["size", "variant", "seed", "params", "all params", "tokens", "steps", "FLOPs", "epochs"]
    print_table("Runs", header, map(_row, runs))
    if fits:
        header = ["size", "variant", "mesh", "GiB per chip", "fits", "pipeline", f"chip-hours at {utilisation:.0%}"]
        print_table(f"Compiled for {target}, not run", header, ([*cell, *_fit_row(one)] for cell, one in fits.items()))
    tuning = f" and at least {len(trials)} LR trials" if trials else ""
    count = "1 run" if len(runs) == 1 else f"{len(runs)} runs"
    print(f"{count}{tuning}: {flops:.3g} FLOPs. params: activated, without embedding and head.")
    return 0


def _row(run: Run) -> list[object]:
    config, account = run.config, run.account
    counts = [f"{count:,}" for count in (account.params, account.total_params, account.tokens, account.steps)]
    epochs = "?" if run.epochs is None else f"{run.epochs:.3f}"
    return [config.size_name, config.variant, config.seed, *counts, f"{account.flops:.3e}", epochs]


def _cell(run: Run) -> tuple[str, str]:
    return run.config.size_name, run.config.variant


def _check_target(runs: Sequence[Run], target: str, utilisation: float) -> dict[tuple[str, str], records.Record]:
    if not 0 < utilisation <= 1:
        raise UserError(f"--utilisation must be a share between 0 and 1, got {utilisation}.")
    devices, fits = slice_devices(target), {}
    runtime.configure()
    for run in runs:
        mesh_shape(run.config, len(devices))
    for cell, run in {_cell(run): run for run in runs}.items():
        note(f"Compiling {' '.join(cell)} for {target}.")
        fits[cell] = check_fit(run, devices, utilisation)
    return fits


def _fit_row(fit: records.Record) -> list[str]:
    needed, pipeline = fit["bytes_per_chip"], fit["pipeline"]
    memory = f"{needed / 2**30:.1f}" if needed else f"over {max(fit['state_bytes'], fit['chip_bytes']) / 2**30:.1f}"
    return [
        ", ".join(f"{axis} {size}" for axis, size in fit["mesh"].items() if size > 1),
        f"{memory} of {fit['chip_bytes'] / 2**30:.0f}",
        "yes" if fit["fits"] else f"no: {fit['advice']}",
        f"{pipeline['bytes_per_chip_and_step'] / 2**20:,.1f} MiB a step, bubble {pipeline['bubble']:.0%}"
        if pipeline
        else "-",
        f"{fit['chip_hours']:,.1f}",
    ]
