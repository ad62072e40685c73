"""Reading a study from its manifest and the records of its runs."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import pandas as pd

from analysis.sources.names import listing
from analysis.sources.runs import Design, Runs
from analysis.sources.tables.settings import setting_text
from attnres_jax.records.metrics import MAGNITUDES, MetricsLine, read_metrics
from attnres_jax.records.run import Result
from attnres_jax.records.scores import Scores
from attnres_jax.records.status import Status
from attnres_jax.records.study import RUNS, PlannedRun, StudyManifest

# The sections of a run's settings that say what was trained. `residual` is the scheme itself, which is what a study
# varies on purpose, and the others only say where and how it was computed.
SETTING_SECTIONS = ("model", "data", "train", "optimizer")
# These are in the columns of roles already: as fingerprints, as the tokens, or under their own names.
_SETTINGS_WITH_ROLES = (
    *("data.corpus", "train.steps", "train.tokens", "train.tokens_per_param", "train.flops"),
    *("optimizer.lr", "optimizer.schedule", "optimizer.warmup"),
)
_FACTS = {"seed", "params", "tokens", "flops", "lr", "schedule", "warmup", "epochs", "steps"}


def read_records(folder: Path, manifest: StudyManifest) -> Runs:
    """Returns a row for each run that the study calls for, whether or not it has ended."""
    results = [_result(folder, run) for run in manifest.runs]
    frame = _frame(manifest, manifest.runs, results)
    trials = _frame(manifest, manifest.trials, [_result(folder, trial) for trial in manifest.trials])

    curves: list[dict[str, Any]] = []
    dynamics: list[dict[str, Any]] = []
    scores: list[dict[str, Any]] = []
    for run in manifest.runs:
        if run.folder is None:
            continue
        run_folder = folder / RUNS / run.folder
        lines = read_metrics(run_folder)
        curves += _curve(run, lines)
        dynamics += _last_magnitudes(run, lines)
        scores += _scores(run, Scores.read(run_folder))

    design = design_of(manifest)
    return Runs(
        str(folder),
        frame,
        study_warnings(frame),
        study_provenance(folder, design) | _provenance_of_runs([result for result in results if result]),
        settings=setting_columns(frame),
        is_ours=True,
        design=design,
        trials=trials,
        curves=pd.DataFrame(curves),
        dynamics=pd.DataFrame(dynamics),
        scores=pd.DataFrame(scores),
    )


def design_of(manifest: StudyManifest) -> Design:
    """Takes from a manifest what the analysis needs."""
    return Design(
        name=manifest.name,
        description=manifest.description,
        baseline=manifest.baseline,
        report=manifest.report,
        budgets=tuple(manifest.budgets or ()),
        allow_mismatch=tuple(manifest.allow_mismatch),
        tuning=manifest.tuning["protocol"] if manifest.tuning else None,
    )


def planned_columns(manifest: StudyManifest, run: PlannedRun) -> dict[str, Any]:
    """Returns what only the manifest knows of a run: its model's shape, and how its rate was chosen."""
    bases = [rate.basis for rate in manifest.learning_rates if (rate.size, rate.variant) == (run.size, run.variant)]
    is_chosen = bases and run in manifest.runs
    return {**run.shape.model_dump(), "steps": run.steps, "lr_basis": bases[0] if is_chosen else None}


def dotted_settings(config: Mapping[str, Any]) -> dict[str, str]:
    """Returns the settings that say what was trained, as text by dotted key."""
    sections = {name: config[name] for name in SETTING_SECTIONS if config.get(name)}
    settings = {}
    for flat in pd.json_normalize(sections).to_dict("records"):
        for key, value in flat.items():
            if key == "train.init_from" and value:
                value = _last_name(value)
            if key not in _SETTINGS_WITH_ROLES:
                settings[key] = setting_text(value if isinstance(value, str) else json.dumps(value))
    return settings


def setting_columns(frame: pd.DataFrame) -> tuple[str, ...]:
    """Returns the columns that `dotted_settings` gave."""
    prefixes = tuple(f"{section}." for section in SETTING_SECTIONS)
    return tuple(column for column in frame if column.startswith(prefixes))


def study_warnings(frame: pd.DataFrame) -> list[str]:
    """Returns what a reader should know about how the study's runs were trained and tuned."""

    def describe(runs: pd.DataFrame) -> str:
        return listing((runs["size"] + " " + runs.variant).unique())

    warnings = []
    runs = frame.reindex(columns=["size", "variant", "epochs", "lr_basis", "folder"])
    if (runs.epochs > 1).any():
        warnings.append(f"Runs repeat their training data, for up to {runs.epochs.max():.3g} epochs.")
    on_edge = runs[runs.lr_basis.isin(["edge"])]
    if not on_edge.empty:
        warnings.append(f"The best LR lies on the edge of its grid for: {describe(on_edge)}.")
    unsettled = runs[runs.folder.isna()]
    if not unsettled.empty:
        warnings.append(f"No LR is settled, as trials are missing, failed or all diverged, for: {describe(unsettled)}.")
    return warnings


def study_provenance(source: Path, design: Design) -> dict[str, str]:
    """Names a study, and how it was tuned."""
    provenance = {"source": str(source), "study": design.name or "unnamed"}
    if design.tuning:
        provenance["learning rates"] = f"tuned, protocol '{design.tuning}'"
    return provenance


def _result(folder: Path, run: PlannedRun) -> Result | None:
    return None if run.folder is None else Result.read(folder / RUNS / run.folder)


def _frame(manifest: StudyManifest, runs: Sequence[PlannedRun], results: Sequence[Result | None]) -> pd.DataFrame:
    rows = [_row(manifest, run, result) for run, result in zip(runs, results, strict=True)]
    if not rows:
        return pd.DataFrame()
    return pd.DataFrame(rows).astype({"loss": float, "seconds": float, "lr": float, "epochs": float})


def _row(manifest: StudyManifest, run: PlannedRun, result: Result | None) -> dict[str, Any]:
    # What the run recorded wins over the plan, except for its labels, which the study may have changed.
    facts = result or run
    row = _labels(run) | facts.model_dump(include=_FACTS) | facts.fingerprints
    row |= planned_columns(manifest, run)
    row["folder"] = run.folder
    if result is None:
        return row | {"status": Status.MISSING.value, "loss": None, "seconds": None, "device": None}
    row |= {"status": result.status.value, "loss": result.val_loss, "seconds": result.seconds, "device": result.device}
    row["corpus_name"] = _last_name(result.config["data"]["corpus"])
    row["tokenizer_name"] = _last_name(result.vocabulary.name)
    return row | dotted_settings(result.config)


def _last_name(location: str) -> str:
    """Tables get published, and the rest of a path says something only about the machine."""
    return PurePosixPath(location).name or location


def _labels(run: PlannedRun) -> dict[str, Any]:
    return {"variant": run.variant, "size": run.size, "seed": run.seed}


def _curve(run: PlannedRun, lines: Sequence[MetricsLine]) -> list[dict[str, Any]]:
    """Joins the lines of each step, since training and validation are logged apart."""
    rows_by_step: dict[int, dict[str, Any]] = {}
    for line in lines:
        if line.loss is None and line.val_loss is None:
            continue
        progress = {"step": line.step, "tokens": line.tokens, "flops": run.flops * line.tokens / run.tokens}
        row = rows_by_step.setdefault(line.step, {**_labels(run), **progress, "loss": math.nan, "val_loss": math.nan})
        row |= line.model_dump(exclude_none=True, exclude=set(MAGNITUDES))
    return list(rows_by_step.values())


def _last_magnitudes(run: PlannedRun, lines: Sequence[MetricsLine]) -> list[dict[str, Any]]:
    """Returns a row for each sublayer at the run's last step, or nothing if it did not get there."""
    final = [line for line in lines if line.output_rms is not None and line.step == run.steps]
    if not final:
        return []
    magnitudes = pd.DataFrame(final[-1].model_dump(include=set(MAGNITUDES)), dtype=float)[list(MAGNITUDES)]
    by_sublayer = enumerate(magnitudes.to_dict("records"), 1)
    return [{**_labels(run), "sublayer": sublayer, **values} for sublayer, values in by_sublayer]


def _scores(run: PlannedRun, scores: Scores | None) -> list[dict[str, Any]]:
    if scores is None:
        return []
    return [{**_labels(run), "score": name, "value": value} for name, value in scores.by_name().items()]


def _provenance_of_runs(results: Sequence[Result]) -> dict[str, str]:
    """Lists the devices, the data and the versions that the runs had."""
    found: dict[str, set[str]] = {}
    for result in results:
        for key, value in {"device": result.device, **result.fingerprints, **result.versions}.items():
            if value:
                found.setdefault(key, set()).add(value)
    return {key: listing(sorted(values)) for key, values in found.items()}
