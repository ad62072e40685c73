"""Training one run in this process, or this group of processes, and keeping its folder's records."""

import contextlib
import datetime
import importlib.metadata
import os
import platform
import traceback
from pathlib import Path

import jax

from attnres_jax import records
from attnres_jax.base.errors import UserError
from attnres_jax.parallel import hosts
from attnres_jax.residuals.evaluation import check_backend
from sweeps.cli.output import note
from sweeps.planning.runs import Run
from sweeps.running import locks
from sweeps.running.stopping import StopRequest

ERROR_LOG = "error.log"


class BusyError(UserError):
    """Another process is training this run."""


def is_done(result: records.Record | None) -> bool:
    """A diverged run would diverge again. A failed one gets another try."""
    return result is not None and result["status"] != "failed"


def announce(run: Run, folder: Path) -> None:
    """Writes the run.json from which a worker learns what to train."""
    folder.mkdir(parents=True, exist_ok=True)
    records.write(folder / records.RUN, {**_header(run), "defining_settings": run.defining_settings})


def execute(run: Run, folder: Path, stop: StopRequest) -> tuple[records.Record | None, bool]:
    """The result, or None if the run was stopped and can resume; and whether this call trained."""
    from attnres_jax.training.loop import train  # The driver uses this module and needs no Orbax or Grain.

    check_backend(run.config.model.depth_backend, jax.devices()[0])
    with contextlib.ExitStack() as held:
        # One host decides, so that none can wait in a collective for another that saw a different folder.
        begun = hosts.from_leader(lambda: _begin(run, folder, held))
        if begun is None:
            raise BusyError(f"Another process is training in {folder}.")
        if is_done(begun["result"]):
            return begun["result"], False
        assert run.store is not None
        try:
            measured = train(run.config, run.store, run.account, run.identity, folder, stop.at_step)
        except Exception as error:
            return _fail(run, folder, error), True
        return measured and hosts.from_leader(lambda: _write_result(run, folder, measured.to_json())), True


def record_failure(run: Run, folder: Path, error: str) -> records.Record:
    unknown: records.Record = {"val_loss": None, "seconds": None, "resumed_from_step": 0, "mesh": {}}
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


def _begin(run: Run, folder: Path, held: contextlib.ExitStack) -> records.Record | None:
    _check_folder(run, folder)
    if not held.enter_context(locks.lock(folder)):
        return None
    _check_folder(run, folder)  # Again, now that nobody else can write.
    result = records.read(folder / records.RESULT)
    if not is_done(result):
        announce(run, folder)
        for stale in (records.RESULT, ERROR_LOG):
            (folder / stale).unlink(missing_ok=True)
    return {"result": result}


def _check_folder(run: Run, folder: Path) -> None:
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


def _fail(run: Run, folder: Path, error: Exception) -> records.Record:
    message = f"{type(error).__name__}: {error}".splitlines()[0][:500]
    try:
        if hosts.is_leader():
            result = record_failure(run, folder, message)
            records.write_text(folder / ERROR_LOG, traceback.format_exc())
    finally:
        if hosts.in_group():
            note(f"error: {message}")
            os._exit(1)  # An orderly exit would wait for hosts that are stuck waiting for this one.
    return result


def _header(run: Run) -> records.Record:
    assert run.store is not None
    vocabulary = run.store.vocabulary.to_json()
    return {
        "identity": run.identity,
        **run.describe(),
        "vocabulary": vocabulary,
        "config": run.config.model_dump(mode="json"),
    }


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
