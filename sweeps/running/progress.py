"""`attnres status`."""

import collections
from pathlib import Path

from attnres_jax import records
from attnres_jax.base.errors import UserError
from sweeps.cli.output import print_json, print_table
from sweeps.running import locks


def status(source: str, as_json: bool) -> int:
    folder = records.locate(source)
    if study := records.read(folder / records.STUDY):
        runs = [
            _progress(entry, kind, folder / records.RUNS / entry["folder"] if entry["folder"] else None)
            for kind, key in (("trial", "trials"), ("run", "runs"))
            for entry in study[key]
        ]
    elif run := records.read(folder / records.RUN):
        runs = [_progress(run, "run", folder)]
    else:
        raise UserError(f"{folder} is not the folder of a study or a run.")
    if as_json:
        print_json({"runs": runs})
        return 0
    rows = [
        [
            *(run[key] for key in ("kind", "size", "variant", "seed")),
            "untuned" if run["lr"] is None else f"{run['lr']:g}",
            run["status"],
            f"{run['step']}/{run['steps']}",
            run["error"] or ("" if run["val_loss"] is None else f"{run['val_loss']:.4f}"),
        ]
        for run in runs
    ]
    print_table(str(folder), ["kind", "size", "variant", "seed", "lr", "status", "step", "val loss"], rows)
    counts = collections.Counter(run["status"] for run in runs)
    done = sum(run["flops"] * run["step"] / run["steps"] for run in runs) / sum(run["flops"] for run in runs)
    print(f"{', '.join(f'{count} {name}' for name, count in counts.items())}; {done:.0%} of the FLOPs.")
    return 0


def _progress(entry: records.Record, kind: str, folder: Path | None) -> records.Record:
    state, step, result = "pending", 0, {}
    if folder is not None and (folder / records.RUN).exists():
        result = records.read(folder / records.RESULT) or {}
        step = max((line["step"] for line in records.read_metrics(folder)), default=0)
        state = result.get("status") or ("running" if locks.is_locked(folder) else "interrupted" if step else "pending")
    known = {key: entry[key] for key in ("size", "variant", "seed", "lr", "steps", "flops")}
    outcome = {key: result.get(key) for key in ("val_loss", "error")}
    return {"kind": kind, **known, "status": state, "step": step, **outcome}
