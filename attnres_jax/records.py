"""The files of a run's folder and of a study's folder. Standard library only: analysis imports this.

docs/formats.md describes each file.
"""

import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from attnres_jax.errors import UserError

__all__ = ["UserError"]  # Analysis may import this module alone, and raises the same error.

FORMAT = 1
RUN = "run.json"
RESULT = "result.json"
METRICS = "metrics.jsonl"
STUDY = "study.json"
RUNS = "runs"
CHECKPOINTS = "checkpoints"
GRID_SIZE = re.compile(r"d(\d+(?:\.\d+)?)_h(\d+(?:\.\d+)?)")  # Width and heads, each per block.
LOCK = ".lock"
PARTIAL_SUFFIX = ".partial"
_LITTER = (LOCK, ".DS_Store", "lost+found")

type Record = dict[str, Any]


def write_text(path: Path, text: str) -> None:
    """Replaces `path` in one step, so that a crash or a full disk leaves the old content whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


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
        tempfile.NamedTemporaryFile(dir=folder, prefix=".", suffix=PARTIAL_SUFFIX).close()
        # Listed before the marker is read: a driver beside us writes the marker before all else.
        names = [path.name for path in folder.iterdir()]
    except FileExistsError:
        raise UserError(f"{folder} is a file. --out needs a folder.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.") from None
    record = read(folder / marker)
    others = sorted(name for name in names if name not in _LITTER and not name.endswith(PARTIAL_SUFFIX))
    if record is None and others:
        raise UserError(
            f"{folder} holds something else ({', '.join(others[:3])}). Choose a new or empty folder."
        )
    return record


def last_checkpoint(folder: Path) -> int | None:
    """The step of a run's newest whole checkpoint. One that is being written has a longer name."""
    return max(
        (int(path.name) for path in (folder / CHECKPOINTS).glob("*") if path.name.isdigit()), default=None
    )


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


def append_metrics(folder: Path, line: Record) -> None:
    with (folder / METRICS).open("a", encoding="utf-8") as file:
        file.write(json.dumps({"format": FORMAT, **line}, allow_nan=False) + "\n")


def rewind_metrics(folder: Path, step: int) -> None:
    """Drops the lines after `step`, which a resumed run is about to write again."""
    kept = [line for line in read_metrics(folder) if line["step"] <= step]
    write_text(folder / METRICS, "".join(json.dumps(line) + "\n" for line in kept))
