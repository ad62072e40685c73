"""What a change to a study takes out of its tables: one snapshot of them in `earlier/`, and one message.

The tables and the report hold the runs of the study as it was last swept. A sweep with fewer seeds, sizes or variants,
or with a changed setting or corpus, therefore takes finished runs out of them, although their folders stay.
"""

import collections
import platform
from pathlib import Path

from analysis.sources.study_folder import write_results
from analysis.sources.study_records import read_records
from attnres_jax.base.messages import warn
from attnres_jax.base.paths import make_folder
from attnres_jax.config import STDLIB
from attnres_jax.records import leases
from attnres_jax.records.run import Result, RunRecord
from attnres_jax.records.study import EARLIER, RUNS, PlannedRun, StudyManifest, earlier_versions
from sweeps.folders.study_state import StudyState
from sweeps.planning.identity import describe_changes
from sweeps.planning.runs import Run, identity_in


def keep_earlier_results(state: StudyState, dry_run: bool = False) -> None:
    """If finished runs leave the tables, keeps those in `earlier/NUMBER`, and says which runs leave and why.

    Call it once `state` knows the results, and before the manifest of the last sweep is replaced.
    """
    previous = StudyManifest.read_if_intact(state.folder)
    if previous is None:
        return
    # Runs are compared by identity, so one whose size or variant was only renamed stays.
    staying = {run.identity for run in state.settled_runs()}
    leaving = {
        state.folder / RUNS / entry.folder: entry
        for entry in previous.runs
        if entry.folder and state.has_finished(entry.folder) and identity_in(entry.folder) not in staying
    }
    if not leaving:
        return
    lines = _describe_leaving(leaving, state)
    lines.append(f"Nothing is deleted from {state.folder / RUNS}: undo the change, and they return without training.")
    if not dry_run:
        lines.append(f"The results so far are kept, and `attnres fit {_snapshot(previous, state.folder)}` fits them.")
    warn("\n".join(lines))


def _snapshot(previous: StudyManifest, study_folder: Path) -> Path:
    with leases.wait_for(study_folder):  # Several sweeps of the changed study may start together.
        versions = earlier_versions(study_folder)
        if versions and StudyManifest.read_if_intact(versions[-1]) == previous:
            folder = versions[-1]  # A sweep has come this far, and has not replaced the manifest yet.
        else:
            folder = study_folder / EARLIER / str(int(versions[-1].name) + 1 if versions else 1)
        make_folder(folder)
        write_results(read_records(study_folder, previous), folder)
        previous.write(folder)
    return folder


def _describe_leaving(leaving: dict[Path, PlannedRun], state: StudyState) -> list[str]:
    seeds_by_cell: dict[str, list[str]] = collections.defaultdict(list)
    causes: collections.Counter[str] = collections.Counter()
    reported = {(run.config.size_name, run.config.variant, run.config.seed): run for run, _ in state.reported()}
    settled = {run.identity for run in state.settled_runs()}
    for folder, entry in leaving.items():
        seeds_by_cell[f"{entry.size} {entry.variant}"].append(str(entry.seed))
        successor = reported.get((entry.size, entry.variant, entry.seed))
        if successor is None:
            causes["the study no longer has its size, variant or seed"] += 1
        else:
            causes.update(_changes_since(folder, entry, successor, successor.identity in settled))

    count = "1 finished run leaves" if len(leaving) == 1 else f"{len(leaving)} finished runs leave"
    return [
        f"{count} results.csv and the report, as the study has changed since its last sweep:",
        *(f"  {cell}: seed{'s' * (len(seeds) > 1)} {', '.join(seeds)}" for cell, seeds in seeds_by_cell.items()),
        "Why, and for how many runs:",
        *(f"- {cause} ({runs})" for cause, runs in causes.most_common()),
    ]


def _changes_since(folder: Path, entry: PlannedRun, successor: Run, is_settled: bool) -> list[str]:
    record = RunRecord.read_if_intact(folder)
    result = Result.read_if_intact(folder)
    if record is None or result is None:
        return ["unknown, as its records are lost"]
    # Until tuning has settled a run, its present values are not those that it will train with.
    undecided = set() if is_settled else {"optimizer.lr", *entry.settings}
    old = {key: value for key, value in record.defining_settings.items() if key not in undecided}
    new = {key: value for key, value in successor.defining_settings.items() if key not in undecided}
    changes = describe_changes(old, new) + _change_of_python(result, successor)
    if not changes and not is_settled:
        return ["tuning has trials to add; the run returns if they choose as before"]
    return changes


def _change_of_python(old: Result, new: Run) -> list[str]:
    """Returns a phrase if the built-in corpus has changed with Python, which a user would not suspect."""
    is_built_in = old.config["data"]["corpus"] == new.config.data.corpus == STDLIB and STDLIB in new.config.data.weights
    then = old.versions.get("python")
    now = platform.python_version()
    if not is_built_in or old.fingerprints == new.fingerprints or then == now:
        return []
    return [f"the built-in corpus is Python's standard library, and Python was {then}, is now {now}"]
