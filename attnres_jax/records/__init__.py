"""The files of a run's folder and of a study's folder. No JAX: analysis imports this.

docs/formats.md describes each file.
"""

import json
import re
import uuid
from pathlib import Path
from typing import Any

from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import is_remote, locate, write_text

__all__ = ["UserError", "locate"]  # Analysis may import this module alone, and raises the same error.

FORMAT = 1
RUN = "run.json"
RESULT = "result.json"
METRICS = "metrics.jsonl"
SCORES = "scores.json"
STUDY = "study.json"
RUNS = "runs"
CHECKPOINTS = "checkpoints"
GRID_SIZE = re.compile(r"d(\d+(?:\.\d+)?)_h(\d+(?:\.\d+)?)")  # Width and heads, each per block.
LOCK = ".lock"
PARTIAL_SUFFIX = ".partial"
_LITTER = (LOCK, ".DS_Store", "lost+found")

type Record = dict[str, Any]


def write(path: Path, record: Record) -> None:
    write_text(path, json.dumps({"format": FORMAT, **record}, indent=2, allow_nan=False) + "\n")


def read(path: Path) -> Record | None:
    """The record at `path`, or None if there is no such file."""
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it or delete it.") from None
    check_format(record, path)
    return record


def check_format(record: Any, source: object) -> None:
    version = record.get("format") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{source} was not written by attnres: it has no format version.")
    if version > FORMAT:
        raise UserError(f"{source} has format {version}; this version reads up to {FORMAT}. Upgrade attnres.")


def claim(folder: Path, marker: str) -> Record | None:
    """Makes sure that `folder` is writable, and is empty or holds `marker`. Returns that record."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        probe = folder / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
        probe.write_bytes(b"")
        # Listed before the marker is read: a driver beside us writes the marker before all else.
        names = [path.name for path in folder.iterdir()]
        probe.unlink()
    except FileExistsError:
        raise UserError(f"{folder} is a file. --out needs a folder.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror or error}.") from None
    record = read(folder / marker)
    others = sorted(name for name in names if name not in _LITTER and not name.endswith(PARTIAL_SUFFIX))
    if record is None and others:
        raise UserError(f"{folder} holds something else ({', '.join(others[:3])}). Choose a new or empty folder.")
    return record


def read_outcomes(folder: Path) -> dict[str, Record | None]:
    """The status and loss of each run in a study's folder, by folder name; None while it has no result."""
    results = {run.parent.name: read(run.parent / RESULT) for run in (folder / RUNS).glob(f"*/{RUN}")}
    return {name: result and {key: result[key] for key in ("status", "val_loss")} for name, result in results.items()}


def last_checkpoint(folder: Path) -> int | None:
    """The step of a run's newest whole checkpoint. Orbax writes the marker last."""
    names = [marker.parent.name for marker in (folder / CHECKPOINTS).glob("*/commit_success.txt")]
    return max((int(name) for name in names if name.isdigit()), default=None)


def flat_scores(scores: Record) -> dict[str, float]:
    """A run's scores by name. The name tells how they were taken, so that unlike scores never share a row."""
    flat = {"bits per byte": scores["bits_per_byte"]} if scores["bits_per_byte"] else {}
    for task, found in scores["tasks"].items():
        settings = "".join(f", {key} {found[key]}" for key in ("num_fewshot", "limit") if found[key] is not None)
        flat |= {f"{task} {name}{settings}": value for name, value in found["metrics"].items() if "stderr" not in name}
    return flat


def read_metrics(folder: Path) -> list[Record]:
    """The lines of a run's metrics, less a last line that a crash cut short."""
    path = folder / METRICS
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else []:
        try:
            line = json.loads(text)
        except ValueError:
            continue
        check_format(line, path)
        lines.append(line)
    return lines


def append_metrics(folder: Path, lines: list[Record]) -> None:
    path = folder / METRICS
    text = "".join(json.dumps({"format": FORMAT, **line}, allow_nan=False) + "\n" for line in lines)
    if is_remote(path):
        write_text(path, path.read_text() + text)
        return
    with path.open("a", encoding="utf-8") as file:
        file.write(text)


def rewind_metrics(folder: Path, step: int) -> None:
    """Drops the lines after `step`, which a resumed run is about to write again."""
    kept = [line for line in read_metrics(folder) if line["step"] <= step]
    write_text(folder / METRICS, "".join(json.dumps(line) + "\n" for line in kept))
