"""Training one run in this process, and keeping its folder's records."""

import datetime
import importlib.metadata
import platform
import traceback
from collections.abc import Callable
from pathlib import Path

from attnres_jax import records
from attnres_jax.errors import UserError
from sweeps.runs import Run

ERROR_LOG = "error.log"


def check_folder(run: Run, folder: Path) -> None:
    """Refuses a folder that holds anything but this very run."""
    stored = records.claim(folder, records.RUN)
    if stored is not None and stored.get("identity") != run.identity:
        old, new = stored.get("defining_settings", {}), run.defining_settings
        changes = [
            f"{key} was {old.get(key, 'the default')}, is now {new.get(key, 'the default')}"
            for key in sorted(old.keys() | new.keys())
            if old.get(key) != new.get(key)
        ]
        raise UserError(f"{folder} holds another run: {'; '.join(changes)}. Choose a new folder.")


def begin(run: Run, folder: Path) -> None:
    """Call with the folder's lock held."""
    records.write(folder / records.RUN, {**_header(run), "defining_settings": run.defining_settings})
    for stale in (records.RESULT, ERROR_LOG):
        (folder / stale).unlink(missing_ok=True)


def execute(run: Run, folder: Path, should_stop: Callable[[], bool]) -> records.Record | None:
    """Trains, and writes the result. Returns None if the run was stopped and can resume."""
    from attnres_jax.train import train  # The driver uses this module and needs no Orbax or Grain.

    assert run.store is not None
    try:
        measured = train(run.config, run.store, run.account.steps, folder, should_stop)
    except Exception as error:
        result = record_failure(run, folder, f"{type(error).__name__}: {error}".splitlines()[0][:500])
        records.write_text(folder / ERROR_LOG, traceback.format_exc())
        return result
    return None if measured is None else _write_result(run, folder, measured)


def record_failure(run: Run, folder: Path, error: str) -> records.Record:
    unknown = {"val_loss": None, "seconds": None, "resumed_from_step": 0, "mesh": {}}
    return _write_result(run, folder, {"status": "failed", "error": error, **unknown})


def outcome(result: records.Record) -> str:
    match result["status"]:
        case "finished":
            resumed = f", resumed from step {step}" if (step := result["resumed_from_step"]) else ""
            return f"finished, validation loss {result['val_loss']:.4f}{resumed}"
        case "diverged":
            return f"diverged by step {result['steps_done']}"
        case _:
            return f"failed: {result['error']}"


def _header(run: Run) -> records.Record:
    return {"identity": run.identity, **run.describe(), "config": run.config.model_dump(mode="json")}


def _write_result(run: Run, folder: Path, measured: records.Record) -> records.Record:
    versions = {name: importlib.metadata.version(name) for name in ("attnres-jax", "jax", "flax", "optax")}
    result = {
        **measured,
        **_header(run),
        "versions": {"python": platform.python_version(), **versions},
        "ended": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
    }
    records.write(folder / records.RESULT, result)
    return result
