"""Reading a study's folder from its records, and writing its tables."""

import math
from pathlib import Path

import pandas as pd

from analysis.sources.names import listing, spreadsheet_safe
from analysis.sources.runs import MAGNITUDES, Design, Runs
from attnres_jax import records
from attnres_jax.records import Record, UserError

RESULTS, TUNING, DYNAMICS = "results.csv", "tuning.csv", "dynamics.csv"
_PLANNED = ("variant", "size", "seed", "params", "tokens", "flops", "lr", "schedule", "warmup", "epochs")
_CSV_COLUMNS = [
    *("variant", "size", "seed", "params", "tokens", "flops", "loss", "lr", "seconds", "status"),
    *("corpus", "tokenizer", "packing", "eval_set", "schedule", "warmup", "epochs", "device", "folder"),
]
_CURVE_POINTS = 400


def read_study(folder: Path) -> Runs:
    study = records.read(folder / records.STUDY)
    if study is None:
        raise UserError(f"{folder} is not a study's folder: it has no {records.STUDY} and no {RESULTS}.")
    results = [_result(folder, entry) for entry in study["runs"]]
    frame = _frame(study["runs"], results)
    trials = _frame(study["trials"], [_result(folder, entry) for entry in study["trials"]])
    warnings = []
    if (frame.epochs > 1).any():
        warnings.append(f"Runs repeat their training data, for up to {frame.epochs.max():.3g} epochs.")
    if edge := [f"{c['size']} {c['variant']}" for c in study["learning_rates"] if c["basis"] == "edge"]:
        warnings.append(f"The best LR lies on the edge of its grid for: {listing(edge)}.")
    if untuned := dict.fromkeys(f"{run['size']} {run['variant']}" for run in study["runs"] if not run["folder"]):
        warnings.append(f"No LR is settled, as trials are missing, failed or all diverged, for: {listing(untuned)}.")
    provenance = _provenance(folder, study, [result for result in results if "versions" in result])
    curves, dynamics, scores = _details(folder, study["runs"])
    design = Design(
        study["name"],
        study["description"],
        study["baseline"],
        study["report"],
        tuple(study["budgets"] or ()),
        tuple(study["allow_mismatch"]),
        study["tuning"]["protocol"] if study["tuning"] else None,
    )
    details = {"trials": trials, "curves": curves, "dynamics": dynamics, "scores": scores}
    return Runs(str(folder), frame, warnings, provenance, is_ours=True, design=design, **details)


def write_results(runs: Runs, folder: Path) -> None:
    """Learning-rate trials stay apart from the reported runs."""
    for name, frame in ((RESULTS, runs.frame), (TUNING, runs.trials)):
        write_csv(frame.reindex(columns=_CSV_COLUMNS), folder / name)
    write_csv(runs.dynamics, folder / DYNAMICS)


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    if frame.empty:
        path.unlink(missing_ok=True)
        return
    safe = frame.assign(attnres_format=records.FORMAT).map(spreadsheet_safe)
    records.write_text(path, safe.to_csv(index=False, lineterminator="\n"))


def _result(folder: Path, entry: Record) -> Record:
    result = entry["folder"] and records.read(folder / records.RUNS / entry["folder"] / records.RESULT)
    return result or {"status": "missing"}


def _frame(entries: list[Record], results: list[Record]) -> pd.DataFrame:
    rows = []
    for entry, result in zip(entries, results, strict=True):
        # What the run recorded wins over the plan, except its labels, which the study may have changed.
        facts = entry | result | {label: entry[label] for label in ("variant", "size")}
        rows.append(
            {
                **{key: facts[key] for key in _PLANNED},
                **facts["fingerprints"],
                **entry["shape"],
                **{key: facts.get(key) for key in ("status", "seconds", "device", "folder")},
                "loss": facts.get("val_loss"),
            }
        )
    frame = pd.DataFrame(rows)
    return frame.astype({"loss": float, "seconds": float, "lr": float}) if rows else frame


def _details(folder: Path, entries: list[Record]) -> list[pd.DataFrame]:
    """Training curves, each run's last diagnostics, and downstream scores."""
    curves, dynamics, scores = [], [], []
    for entry in (entry for entry in entries if entry["folder"]):
        run, labels = (
            folder / records.RUNS / entry["folder"],
            {key: entry[key] for key in ("variant", "size", "seed")},
        )
        lines = records.read_metrics(run)
        losses = [labels | line for line in lines if "loss" in line]
        curves += losses[:: len(losses) // _CURVE_POINTS + 1]
        for line in [line for line in lines if "output_rms" in line and line["step"] == entry["steps"]][-1:]:
            for index in range(len(line["output_rms"])):
                magnitudes = {key: line[key][index] if key in line else math.nan for key in MAGNITUDES}
                dynamics.append({**labels, "sublayer": index + 1, **magnitudes})
        if found := records.read(run / records.SCORES):
            scores += [{**labels, "score": name, "value": value} for name, value in records.flat_scores(found).items()]
    return [pd.DataFrame(rows) for rows in (curves, dynamics, scores)]


def _provenance(folder: Path, study: Record, results: list[Record]) -> dict[str, str]:
    provenance = {"source": str(folder), "study": study["name"] or "unnamed"}
    if study["tuning"]:
        provenance["learning rates"] = f"tuned, protocol '{study['tuning']['protocol']}'"
    facts = [{"device": run.get("device"), **run["fingerprints"], **run["versions"]} for run in results]
    for key in facts[0] if facts else ():
        provenance[key] = listing(sorted({str(run[key]) for run in facts if run.get(key)}))
    return provenance
