"""Reading a study from its manifest and the records of its runs."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import pandas as pd

from analysis.sources import scores
from analysis.sources.names import listing
from analysis.sources.run_table import Design, Runs
from analysis.sources.tables.hyperparameters import setting_text
from analysis.sources.versions import version_columns
from attnres_jax.records.code import CodeRecord
from attnres_jax.records.files import DamagedRecordError, StoredRecord
from attnres_jax.records.metrics import MAGNITUDES, METRICS, MetricsLine, read_metrics
from attnres_jax.records.run import Result, RunRecord
from attnres_jax.records.scores import Scores
from attnres_jax.records.status import Status
from attnres_jax.records.study import RUNS, ChosenRate, PlannedRun, StudyManifest

# The sections of a run's settings that say what was trained. `residual` is the scheme itself, which is what a study
# varies on purpose, and the others only say where and how it was computed.
SETTING_SECTIONS = ("model", "data", "train", "optimizer")
# These are in the columns of roles already: as fingerprints, as the tokens, or under their own names.
_SETTINGS_WITH_ROLES = (
    *("data.corpus", "train.steps", "train.tokens", "train.tokens_per_param", "train.flops"),
    *("optimizer.lr", "optimizer.schedule", "optimizer.warmup", "optimizer.warmup_steps"),
)
# The further validation sets change no run, and their paths say something only about the machine.
_VALIDATION_SETS = "data.eval_corpora"
# Its fingerprint and its name stand for it.
_MIXTURE = "data.mixture"
# Between the entries of a cell that lists a run's shares of the machine, or its setups.
SHARE_SEPARATOR = "; "
_MOST_FILES_NAMED = 20
_SAME_RATE = 1e-9
_FACTS = {"seed", "params", "tokens", "flops", "lr", "schedule", "warmup", "epochs", "steps"}
# A table has these columns only if some run has a value for them.
_OPTIONAL_FACTS = {"warmup_steps", "mixing_count", "held_out_tokens", "held_out_share"}
_BRANCH = {"horizon", "trunk"}


class RunFolder(NamedTuple):
    """One run's folder, and the list that gains a sentence for each damaged file in it."""

    path: Path
    damage: list[str]

    def result(self) -> Result | None:
        """Returns how the run ended. It is None if it has not, or if that cannot be read."""
        self._record()
        consequence = "The run counts as missing, until a sweep rebuilds it."
        result = self._read(Result, consequence)
        if result is not None and not self.path.name.endswith(result.identity):
            self.damage.append(f"{self.path / Result.FILE} is the result of another run. {consequence}")
            return None
        return result

    def version(self) -> dict[str, str]:
        """Returns the cells that say which function the run trained."""
        return version_columns(self._record(), CodeRecord.read_if_intact(self.path))

    def score_cells(self, result: Result) -> dict[str, Any]:
        """Returns the cells of all that the run was scored on, beside its loss."""
        stored = self._read(Scores, "Its scores are left out.")
        return scores.as_columns(result, stored or Scores(bits_per_byte=None, tasks={}))

    def metrics(self) -> list[MetricsLine]:
        """Returns the lines of the run's log that are intact."""
        try:
            return read_metrics(self.path, self.damage.append)
        except OSError as error:
            self.damage.append(f"{self.path / METRICS} cannot be read ({error.strerror}). Its curves are left out.")
            return []

    def _record(self) -> RunRecord | None:
        return self._read(RunRecord, "No result depends on it.")

    def _read[R: StoredRecord](self, kind: type[R], consequence: str) -> R | None:
        try:
            return kind.read(self.path)
        except DamagedRecordError as error:
            self.damage.append(f"{error.finding} {consequence}")
        except OSError as error:
            self.damage.append(f"{self.path / kind.FILE} cannot be read ({error.strerror}). {consequence}")
        return None


def read_records(folder: Path, manifest: StudyManifest) -> Runs:
    """Returns a row for each run that the study calls for, whether or not it has ended."""
    damage: list[str] = []

    def result_of(run: PlannedRun) -> Result | None:
        return None if run.folder is None else RunFolder(folder / RUNS / run.folder, damage).result()

    def scores_and_version(run: PlannedRun, result: Result | None) -> dict[str, Any]:
        if run.folder is None:
            return {}
        run_folder = RunFolder(folder / RUNS / run.folder, damage)
        return (run_folder.score_cells(result) if result else {}) | run_folder.version()

    results = [result_of(run) for run in manifest.runs]
    frame = _frame(manifest.runs, planned_columns(manifest), results)
    frame = frame.join(pd.DataFrame(list(map(scores_and_version, manifest.runs, results))))
    of_trials = [_trial_columns(trial) for trial in manifest.trials]
    trials = _frame(manifest.trials, of_trials, [result_of(trial) for trial in manifest.trials])

    curves: list[dict[str, Any]] = []
    dynamics: list[dict[str, Any]] = []
    for run in manifest.runs:
        if run.folder is None:
            continue
        lines = RunFolder(folder / RUNS / run.folder, damage).metrics()
        curves += _curve(run, lines)
        dynamics += _last_magnitudes(run, lines)

    design = design_of(manifest)
    return Runs(
        str(folder),
        frame,
        study_warnings(frame) + _against_publication(manifest),
        study_provenance(folder, design) | _provenance_of_runs([result for result in results if result]),
        settings=setting_columns(frame),
        is_ours=True,
        design=design,
        trials=trials,
        curves=pd.DataFrame(curves),
        dynamics=pd.DataFrame(dynamics),
        notices=_some_of(list(dict.fromkeys(damage))),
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


def planned_columns(manifest: StudyManifest) -> list[dict[str, Any]]:
    """Returns what only the manifest knows of each reported run: its model's shape, and what tuning chose for it."""
    choices = {(choice.size, choice.variant): choice for choice in manifest.learning_rates}
    listed = (manifest.tuning or {}).get("settings") or {}
    # What a scheme declares is tuned without being listed.
    tuned_keys = dict.fromkeys([*listed, *(key for run in manifest.runs for key in run.settings)])
    pinned = {}
    for variant, own in manifest.variants.items():
        own_keys = pd.json_normalize(own).columns if tuned_keys else ()
        pinned[variant] = " ".join(key for key in tuned_keys if key in own_keys)

    rows = []
    for run in manifest.runs:
        row = _shape_columns(run) | _choice_columns(choices.get((run.size, run.variant)))
        if tuned_keys:
            row |= {"tuned": " ".join(run.settings), "not_tuned": pinned.get(run.variant, "")}
        rows.append(row | _as_texts(run.settings))
    return rows


def dotted_settings(config: Mapping[str, Any]) -> dict[str, str]:
    """Returns the settings that say what was trained, as text by dotted key."""
    sections = {name: config[name] for name in SETTING_SECTIONS if config.get(name)}
    settings = {}
    for flat in pd.json_normalize(sections).to_dict("records"):
        for key, value in flat.items():
            if key == "train.init_from" and value:
                value = _last_name(value)
            if key not in _SETTINGS_WITH_ROLES and not key.startswith((_VALIDATION_SETS, _MIXTURE)):
                settings[key] = value
    return _as_texts(settings)


def setting_columns(frame: pd.DataFrame) -> tuple[str, ...]:
    """Returns the columns that `dotted_settings` gave, and those of a scheme's own settings that were tuned."""
    prefixes = tuple(f"{section}." for section in (*SETTING_SECTIONS, "residual"))
    return tuple(column for column in frame if column.startswith(prefixes))


def study_warnings(frame: pd.DataFrame) -> list[str]:
    """Returns what a reader should know about how the study's runs were trained and tuned."""

    def describe(runs: pd.DataFrame) -> str:
        return listing(dict.fromkeys(f"{size} {variant}" for size, variant in runs[["size", "variant"]].to_numpy()))

    warnings = []
    runs = frame.reindex(columns=["size", "variant", "epochs", "lr", "lr_basis", "predicted_lr", "edges", "folder"])
    if (runs.epochs > 1).any():
        warnings.append(f"Runs repeat their training data, for up to {runs.epochs.max():.3g} epochs.")
    on_edge = runs[runs.lr_basis.isin(["edge"])]
    if not on_edge.empty:
        warnings.append(f"The best LR lies on the edge of its grid for: {describe(on_edge)}.")
    for keys, with_edges in runs.groupby("edges"):
        named = listing(str(keys).split(), 20)
        warnings.append(f"The best value of {named} lies on the edge of its grid for: {describe(with_edges)}.")
    mispredicted = runs[(runs.predicted_lr / runs.lr - 1).abs() > _SAME_RATE]
    if not mispredicted.empty:
        warnings.append(
            f"A neighbour beat the LR that the smaller sizes predicted for: {describe(mispredicted)}. "
            "The other sizes whose LR was not tuned may be off too."
        )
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


def _against_publication(manifest: StudyManifest) -> list[str]:
    if manifest.published is None:
        return []
    return manifest.published.on_other_data([run.fingerprints for run in manifest.runs])


def _some_of(damage: list[str]) -> list[str]:
    others = len(damage) - _MOST_FILES_NAMED
    if others <= 0:
        return damage
    return [*damage[:_MOST_FILES_NAMED], f"{others} more files are damaged. `attnres status` names them."]


def _as_texts(settings: Mapping[str, Any]) -> dict[str, str]:
    return {key: setting_text(one if isinstance(one, str) else json.dumps(one)) for key, one in settings.items()}


def _shape_columns(run: PlannedRun) -> dict[str, Any]:
    return {**run.shape.model_dump(), "steps": run.steps, "lr_basis": None}


def _choice_columns(choice: ChosenRate | None) -> dict[str, Any]:
    if choice is None:
        return {}
    columns: dict[str, Any] = {"lr_basis": choice.basis}
    if choice.edges:
        columns["edges"] = " ".join(choice.edges)
    return columns | choice.model_dump(include={"predicted_lr", "tuned_at"}, exclude_none=True)


def _trial_columns(trial: PlannedRun) -> dict[str, Any]:
    columns = _shape_columns(trial) | trial.model_dump(include={"searched"}, exclude_none=True)
    if trial.settings:
        columns["tuned"] = " ".join(trial.settings)
    return columns | _as_texts(trial.settings)


def _frame(
    runs: Sequence[PlannedRun], planned: Sequence[dict[str, Any]], results: Sequence[Result | None]
) -> pd.DataFrame:
    rows = [_row(*of_run) for of_run in zip(runs, planned, results, strict=True)]
    if not rows:
        return pd.DataFrame()
    return pd.DataFrame(rows).astype({"loss": float, "seconds": float, "lr": float, "epochs": float})


def _row(run: PlannedRun, planned: dict[str, Any], result: Result | None) -> dict[str, Any]:
    # What the run recorded wins over the plan, except for its labels, which the study may have changed.
    facts = result or run
    row = _labels(run) | facts.model_dump(include=_FACTS) | facts.fingerprints
    row |= planned
    row["folder"] = run.folder
    row |= run.model_dump(include=_BRANCH, exclude_none=True)
    row |= facts.model_dump(include=_OPTIONAL_FACTS, exclude_none=True)
    # The earliest runs count a plugin's mixing as 0 unless it declared a figure. A later sweep's plan has counted it.
    counted = facts if facts.mixing_count else run
    if counted.mixing_count:
        row |= counted.model_dump(include={"flops", "mixing_count"})
        row["mixing_flops"] = counted.flops_by_part.get("depth_mixing")
    if result is None:
        return row | {"status": Status.MISSING.value, "loss": None, "seconds": None, "device": None}
    row |= {"status": result.status.value, "loss": result.val_loss, "seconds": result.seconds, "device": result.device}
    row["corpus_name"] = _corpus_name(result.config.get("data", {}))
    row["tokenizer_name"] = _last_name(result.vocabulary.name)
    if result.shares:
        row["shares"] = SHARE_SEPARATOR.join(result.shares)
    if result.clock and result.clock.setups:
        row["setup"] = SHARE_SEPARATOR.join(result.clock.setups)
    if result.clock and result.clock.reference and result.clock.reference_calls:
        row["pace"] = result.clock.reference / result.clock.reference_calls
    return row | dotted_settings(result.config)


def _corpus_name(data: Mapping[str, Any]) -> str:
    mixed = [f"{weight:g} x {_last_name(corpus)}" for corpus, weight in data.get("mixture", {}).items()]
    return " + ".join(sorted(mixed, reverse=True)) or _last_name(str(data.get("corpus", "")))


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
        row |= line.model_dump(exclude_none=True, exclude={*MAGNITUDES, "eval_losses", "scheme"})
        row |= {scores.column_of(name, "loss"): loss for name, loss in (line.eval_losses or {}).items()}
        row |= {f"scheme.{name}": values for name, values in (line.scheme or {}).items()}
    return list(rows_by_step.values())


def _last_magnitudes(run: PlannedRun, lines: Sequence[MetricsLine]) -> list[dict[str, Any]]:
    """Returns a row for each sublayer at the run's last step, or nothing if it did not get there."""
    final = [line for line in lines if line.output_rms is not None and line.step == run.steps]
    if not final:
        return []
    magnitudes = pd.DataFrame({name: pd.Series(getattr(final[-1], name), dtype=float) for name in MAGNITUDES})
    by_sublayer = enumerate(magnitudes.to_dict("records"), 1)
    return [{**_labels(run), "sublayer": sublayer, **values} for sublayer, values in by_sublayer]


def _provenance_of_runs(results: Sequence[Result]) -> dict[str, str]:
    """Lists the devices, the data and the versions that the runs had."""
    found: dict[str, set[str]] = {}
    for result in results:
        for key, value in {"device": result.device, **result.fingerprints, **result.versions}.items():
            if value:
                found.setdefault(key, set()).add(value)
    return {key: listing(sorted(values)) for key, values in found.items()}
