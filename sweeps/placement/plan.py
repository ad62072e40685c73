"""The plan of a study or a run: what would be trained and what it would cost. It needs no device and no corpus."""

from collections.abc import Sequence
from typing import Any

import pydantic

from analysis.power import Forecast, Noise, forecast
from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import note, warn
from attnres_jax.parallel import runtime
from attnres_jax.parallel.mesh import mesh_shape
from attnres_jax.records.files import Record
from attnres_jax.records.run import RunFacts
from sweeps.placement.target import slice_devices
from sweeps.placement.target_fit import TargetFit, check_fit
from sweeps.planning.expansion import Cell
from sweeps.planning.horizons import shared_flops
from sweeps.planning.layering import Document
from sweeps.planning.runs import Run, load_run, warn_of_repetition
from sweeps.planning.spaces import warn_of_untuned
from sweeps.planning.study import Study, load_study
from sweeps.planning.tuning import fewest_trials


class PlanEntry(RunFacts):
    """A reported run in a plan."""

    target: TargetFit | None = None
    """How it fits the TPU slice. The key is there only if the plan was made for one."""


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

    tuned_keys: list[str] = pydantic.Field(default_factory=list, exclude=True)
    """The keys of `tuning.settings`. They are for people too."""

    description: str = pydantic.Field(default="", exclude=True)
    """The study's own description. It is for people, and is left out of the JSON."""


def make_plan(
    document: Document,
    assignments: Sequence[str] = (),
    target: str | None = None,
    utilisation: float = 0.4,
    noise: Noise | None = None,
) -> Plan:
    """Lists what a study or a run would train, and warns of repeated data and of a corpus that is missing.

    Args:
        document: A study or a run, from `read_document`.
        assignments: Texts of the form `KEY=VALUE`, as `--set` takes them.
        target: A TPU slice such as `v5e-256` to compile each size and variant for. This confines the process's JAX
            to the CPU.
        utilisation: The share of the slice's peak FLOP/s that chip-hours assume.
        noise: That of a pilot, or a stated one. With it, the plan says what the study could detect.
    """
    optional: dict[str, Any] = {}
    if document.is_study:
        study = load_study(document, assignments, need_corpus=False)
        runs = study.reported_runs()
        trials = fewest_trials(study)
        optional["description"] = study.config.description
        optional["tuned_keys"] = list(study.config.tuning.settings) if study.config.tuning else []
        if study.config.horizons:
            optional["shared_flops"] = shared_flops(runs)
        if noise is not None:
            optional["forecast"] = _forecast(study, noise)
        warn_of_untuned(study.config, study.cells.values())
    elif noise is not None:
        raise UserError(f"{document.source} is a single run. Only a study has a multiplier to detect.")
    else:
        runs = [load_run(document, assignments, need_corpus=False)]
        trials = []

    warn_of_repetition(runs)
    missing_corpora = {run.config.data.corpus for run in runs if run.store is None}
    for corpus in sorted(missing_corpora):
        warn(f"The corpus {corpus} does not exist yet. Make it with `attnres prepare`.")

    entries = [PlanEntry(**run.describe().to_json()) for run in runs]
    if target:
        fits = _fit_each_cell(runs, target, utilisation)
        entries = [entry.model_copy(update={"target": fits[entry.size, entry.variant]}) for entry in entries]
    return Plan(
        runs=entries,
        trials=[trial.describe() for trial in trials],
        total_flops=sum(run.account.flops for run in runs + trials) - optional.get("shared_flops", 0.0),
        **optional,
    )


def _forecast(study: Study, noise: Noise) -> Forecast:
    config = study.config
    if len(config.variants) < 2:
        raise UserError("The study has one variant, and so no multiplier to detect.")
    # The horizons of one trunk are not independent, so each model counts once.
    longest = [study.cells[sizes[-1], config.baseline_name] for sizes in study.branches.values()]
    flops = [run.account.flops for run in longest]
    return forecast(noise, flops, seeds=len(config.seeds), comparisons=len(config.variants) - 1)


def _fit_each_cell(runs: Sequence[Run], target: str, utilisation: float) -> dict[Cell, TargetFit]:
    """Compiles one run of each size and variant, since seeds share their program."""
    if not 0 < utilisation <= 1:
        raise UserError(f"--utilisation must be a share between 0 and 1, got {utilisation}.")
    devices = slice_devices(target)
    runtime.configure()
    cells = {(run.config.size_name, run.config.variant): run for run in runs}
    # A mesh that cannot work is refused before the first compilation, which may take minutes.
    for run in cells.values():
        mesh_shape(run.config, len(devices))
    fits = {}
    for (size, variant), run in cells.items():
        note(f"Compiling {size} {variant} for {target}.")
        fits[size, variant] = check_fit(run, devices, utilisation)
    return fits
