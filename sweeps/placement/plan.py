"""The plan of a study or a run: what would be trained and what it would cost. It needs no accelerator and no corpus."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pydantic

from analysis.power import Forecast, Noise, forecast
from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import note
from attnres_jax.base.paths import offline
from attnres_jax.parallel import runtime
from attnres_jax.parallel.hardware import CHIPS
from attnres_jax.parallel.mesh import mesh_shape
from attnres_jax.records.files import Record, list_writable_folder
from attnres_jax.records.run import RunFacts
from sweeps.placement.cpu_time import CpuClock
from sweeps.placement.schedule import DEFAULT_CHIP, Schedule, make_schedule, missing_work
from sweeps.placement.simulate import foresee
from sweeps.placement.target import chip_of, parse_chip, target_devices
from sweeps.placement.target_fit import TargetFit, check_fit
from sweeps.placement.tasks import Stage, reported_tasks
from sweeps.placement.utilisation import UtilisationSources
from sweeps.planning.expansion import Cell
from sweeps.planning.horizons import shared_flops
from sweeps.planning.layering import Document
from sweeps.planning.runs import Run, load_run, warn_of_repetition, warn_of_unopened_corpora
from sweeps.planning.spaces import warn_of_untuned
from sweeps.planning.study import Study, load_study, warn_of_design
from sweeps.planning.tuning import fewest_trials


class PlanEntry(RunFacts):
    """A reported run in a plan."""

    target: TargetFit | None = None
    """How it fits the target. The key is there only if the plan was made for one."""


class Plan(Record):
    """What `attnres plan --json` prints."""

    runs: list[PlanEntry]
    """The reported runs, at their untuned learning rates."""

    trials: list[RunFacts]
    """The fewest trials that tuning can need. A grid that grows, or a setting that moves, adds more."""

    total_flops: float
    """The FLOPs of those runs and trials together. A trunk that several horizons share counts once."""

    shared_flops: float | None = None
    """With `horizons`, the FLOPs of the runs that sharing their trunks saves."""

    forecast: Forecast | None = None
    """What the study could detect. The key is there only if the plan was given a noise or a pilot."""

    schedule: Schedule | None = None
    """Who would run where. This key and the next two are there only in a plan for a number of devices."""

    occupancy: float | None = None
    """That of `schedule`."""

    device_hours: float | None = None
    """The estimated cost: the devices, idle or not, times the hours until the last run ends."""

    cpu_hours: float | None = None
    """The estimated time on this machine, with a run on each core. The key is there only for the chip `cpu`."""

    tuned_keys: list[str] = pydantic.Field(default_factory=list, exclude=True)
    """What is tuned besides the rate. They are for people too."""

    h100_hours: float = pydantic.Field(default=0.0, exclude=True)
    """What `total_flops` would take on one H100, to give them a scale."""

    description: str = pydantic.Field(default="", exclude=True)
    """The study's own description. It is for people, and is left out of the JSON."""


def make_plan(
    document: Document,
    assignments: Sequence[str] = (),
    target: str | None = None,
    utilisation: UtilisationSources | None = None,
    noise: Noise | None = None,
    *,
    devices: int | None = None,
    chip: str | None = None,
    folder: Path | None = None,
    hlo_folder: Path | None = None,
) -> Plan:
    """Lists what a study or a run would train, and warns of repeated data and of a corpus that is missing.

    Args:
        document: A study or a run, from `read_document`.
        assignments: Texts of the form `KEY=VALUE`, as `--set` takes them.
        target: A TPU slice such as `v5e-256`, or GPUs such as `h100-8`, to compile each size and variant for. This
            confines the process's JAX to the CPU.
        utilisation: What is known of the share of the peak FLOP/s that runs reach, beside their backbone's estimate.
        noise: That of a pilot, or a stated one. With it, the plan says what the study could detect.
        devices: A number of devices to make a schedule for.
        chip: Their kind, by default that of `target` or else a v5p. `cpu` times this machine instead.
        folder: The study's folder, of which only what it lacks is counted. Without it no bucket is contacted.
        hlo_folder: Where to save the programs that are compiled for `target`.
    """
    if hlo_folder is not None and target is None:
        raise UserError("--hlo saves what --target compiles. Give a --target, such as h100-8.")
    utilisation = utilisation or UtilisationSources()
    chip = _resolve_chip(chip, target, devices, utilisation)
    with offline(folder is None):
        return _make_plan(document, assignments, target, utilisation, noise, devices, chip, folder, hlo_folder)


def warn_of_study(study: Study) -> None:
    """Gives all of a plan's warnings."""
    warn_of_design(study)
    warn_of_untuned(study.config, study.cells.values())
    warn_of_repetition(study.reported_runs())
    warn_of_unopened_corpora(study.reported_runs())


def _resolve_chip(chip: str | None, target: str | None, devices: int | None, utilisation: UtilisationSources) -> str:
    if chip is None:
        return chip_of(target) if target else DEFAULT_CHIP
    if chip.lower() == "cpu":
        if devices is not None or target or utilisation.stated:
            raise UserError("--chip cpu times this machine, so leave out --devices, --target and --utilisation.")
        return "cpu"
    if devices is None or target:
        raise UserError("--chip goes with --devices, and in place of --target.")
    return parse_chip(chip)


def _make_plan(
    document: Document,
    assignments: Sequence[str],
    target: str | None,
    utilisation: UtilisationSources,
    noise: Noise | None,
    devices: int | None,
    chip: str,
    folder: Path | None,
    hlo_folder: Path | None,
) -> Plan:
    optional: dict[str, Any] = {}
    study = None
    if document.is_study:
        # Runs are found in a folder by their identities, which need the corpus.
        study = load_study(document, assignments, need_corpus=folder is not None and folder.exists())
        runs = study.reported_runs()
        trials = fewest_trials(study)
        optional["description"] = study.config.description
        optional["tuned_keys"] = study.tuned_keys
        if study.config.horizons:
            optional["shared_flops"] = shared_flops(runs)
        if noise is not None:
            optional["forecast"] = _forecast(study, noise)
        warn_of_study(study)
    elif noise is not None:
        raise UserError(f"{document.source} is a single run. Only a study has a multiplier to detect.")
    else:
        runs = [load_run(document, assignments, need_corpus=False)]
        trials = []
        warn_of_repetition(runs)
        warn_of_unopened_corpora(runs)

    total_flops = sum(run.account.flops for run in runs + trials) - optional.get("shared_flops", 0.0)

    missing = None
    if folder is not None:
        if study is None:
            raise UserError(f"{document.source} is a single run. `attnres status {folder}` shows how far it has come.")
        missing = missing_work(study, folder)
        tasks = [task for stage in missing for task in stage.tasks]
        runs = [task.run for task in tasks if not task.is_trial]
        trials = [task.run for task in tasks if task.is_trial]
        total_flops = sum(task.flops for task in tasks)
        optional.pop("shared_flops", None)
    if devices is not None or chip == "cpu":
        optional |= _duration(study, runs, missing, devices, chip, utilisation)

    if runs or trials:
        share = utilisation.of([*runs, *trials], "h100").share
        optional["h100_hours"] = total_flops / (share * CHIPS["h100"].peak_flops) / 3600
    entries = [PlanEntry(**run.describe().to_json()) for run in runs]
    if target:
        fits = _fit_each_cell(runs, target, utilisation, hlo_folder)
        entries = [entry.model_copy(update={"target": fits[entry.size, entry.variant]}) for entry in entries]
    return Plan(runs=entries, trials=[trial.describe() for trial in trials], total_flops=total_flops, **optional)


def _duration(
    study: Study | None,
    runs: Sequence[Run],
    missing: Sequence[Stage] | None,
    devices: int | None,
    chip: str,
    utilisation: UtilisationSources,
) -> dict[str, Any]:
    """Returns the keys of a plan that say how long it takes: on so many devices, or else on this machine's CPU."""
    whole = foresee(study, outcomes={}) if study else [Stage(reported_tasks(runs))]
    to_train = whole if missing is None else missing
    if devices is None:
        return {"cpu_hours": CpuClock().hours([task for stage in to_train for task in stage.tasks])}
    jobs = study.config.jobs if study else 1
    assumed = utilisation.of((task.run for stage in whole for task in stage.tasks), chip)
    schedule = make_schedule(whole, to_train, jobs, devices, chip, assumed)
    return {"schedule": schedule, "occupancy": schedule.occupancy, "device_hours": devices * schedule.hours}


def _forecast(study: Study, noise: Noise) -> Forecast:
    config = study.config
    if len(config.variants) < 2:
        raise UserError("The study has one variant, and so no multiplier to detect.")
    # The horizons of one trunk are not independent, so each model counts once.
    longest = [study.cells[sizes[-1], config.baseline_name] for sizes in study.branches.values()]
    flops = [run.account.flops for run in longest]
    return forecast(noise, flops, seeds=len(config.seeds), comparisons=len(config.variants) - 1)


def _fit_each_cell(
    runs: Sequence[Run], target: str, utilisation: UtilisationSources, hlo_folder: Path | None
) -> dict[Cell, TargetFit]:
    """Compiles one run of each size and variant, since seeds share their program."""
    devices = target_devices(target)
    runtime.configure()
    cells = {(run.config.size_name, run.config.variant): run for run in runs}
    # A mesh that cannot work is refused before the first compilation, which may take minutes.
    for run in cells.values():
        mesh_shape(run.config, len(devices))
    if hlo_folder is not None:
        list_writable_folder(hlo_folder)
    fits = {}
    for (size, variant), run in cells.items():
        note(f"Compiling {size} {variant} for {target}.")
        fits[size, variant], text = check_fit(run, devices, utilisation.of([run], chip_of(target)))
        if hlo_folder is not None and text:
            (hlo_folder / f"{quote(size, safe='')}-{quote(variant, safe='')}.hlo").write_text(text, encoding="utf-8")
    return fits
