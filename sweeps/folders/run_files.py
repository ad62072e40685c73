"""Writing the files that say what a run is and how it ended, and reading a run back from them."""

import copy
import dataclasses
import datetime
from pathlib import Path

from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import make_folder
from attnres_jax.config import RunConfig
from attnres_jax.records import plugins
from attnres_jax.records.attempts import Attempts
from attnres_jax.records.code import present_versions
from attnres_jax.records.run import Measurements, Result, RunHeader, RunRecord
from attnres_jax.records.status import Status
from attnres_jax.training.layout import ACCUMULATE, MESH, open_settings
from sweeps.planning.identity import REVISION, former_entries
from sweeps.planning.runs import Run, plan_run

ERROR_LOG = "error.log"


def announce(run: Run, folder: Path) -> None:
    """Writes the run.json from which a worker learns what to train, a copy of the run's plugins, and its code.json."""
    make_folder(folder)
    store_plugins(run, folder)
    header = _header(run).to_json()
    RunRecord(**header, defining_settings=run.defining_settings, open_settings=open_settings(run.config)).write(folder)
    if run.code is not None:
        run.code.store(folder)


def store_plugins(run: Run, folder: Path) -> None:
    """Copies the plugins into the run's folder, if its scheme comes from one."""
    plugins.store(folder, run.config.model_dump(mode="json"), run.defining_settings)


def read_announcement(folder: Path) -> RunRecord:
    """Returns the run.json of a folder that must have one."""
    record = RunRecord.read(folder)
    if record is None:
        raise UserError(f"{folder} is not a run's folder: it has no {RunRecord.FILE}.")
    return record


def plan_announced_run(record: RunRecord, folder: Path) -> Run:
    """Returns the run that the run.json of `folder` describes, with its corpus open."""
    try:
        settings = copy.deepcopy(plugins.announced_settings(folder, record))
        if MESH in record.open_settings:
            del settings["mesh"]
        if ACCUMULATE in record.open_settings:
            del settings["train"]["accumulate"]
        run = plan_run(RunConfig.from_record(settings))
        stored = record.defining_settings
        return dataclasses.replace(
            run, revision=stored.get(REVISION, 0), former_entries=former_entries(stored), horizon=record.horizon
        )
    except UserError as error:
        raise UserError(f"{folder / RunRecord.FILE}: {error}") from None


def write_result(run: Run, folder: Path, measured: Measurements) -> Result:
    """Writes and returns the result.json of a run that has ended."""
    ended = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    result = Result(**measured.to_json(), **_header(run).to_json(), versions=present_versions(), ended=ended)
    result = result.checked_for_collapse(folder)
    result.write(folder)
    if result.is_done:
        (folder / Attempts.FILE).unlink(missing_ok=True)
    return result


def write_failure(run: Run, folder: Path, error: str) -> Result:
    """Writes and returns the result.json of a run that `error` ended, of which nothing was measured."""
    nothing = Measurements(status=Status.FAILED, error=error, val_loss=None, seconds=None, resumed_from_step=0, mesh={})
    return write_result(run, folder, nothing)


def clear_failure(folder: Path) -> None:
    """Deletes the result and the traceback of a failed run that is about to be tried again."""
    (folder / Result.FILE).unlink(missing_ok=True)
    (folder / ERROR_LOG).unlink(missing_ok=True)


def describe_ending(result: Result) -> str:
    """Says in a few words how a run ended."""
    match result.status:
        case Status.FINISHED:
            resumed = f", resumed from step {result.resumed_from_step}" if result.resumed_from_step else ""
            return f"finished, validation loss {result.val_loss:.4f}{resumed}"
        case Status.COLLAPSED:
            return f"collapsed to the loss of a uniform guess, {result.val_loss:.4f}"
        case Status.DIVERGED:
            reason = f": {result.divergence}" if result.divergence else ""
            return f"diverged by step {result.steps_done}{reason}"
        case Status.FAILED:
            return f"failed: {result.error}"


def _header(run: Run) -> RunHeader:
    assert run.store is not None, "A run that was planned without its corpus cannot be trained."
    return RunHeader(
        **run.describe().to_json(),
        identity=run.identity,
        vocabulary=run.store.vocabulary,
        config=run.config.to_record(),
    )
