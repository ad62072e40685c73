"""Warning that finished runs are about to leave a study's tables, and saying what has changed.

The tables and the report hold the runs of the study as it was last swept. A sweep with fewer seeds, sizes or variants,
or with a changed setting or corpus, therefore takes finished runs out of them, although their folders stay.
"""

import collections
from collections.abc import Iterable, Mapping, Sequence

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import warn
from attnres_jax.records.run import Result, RunRecord
from attnres_jax.records.study import RUNS, PlannedRun, StudyManifest
from sweeps.folders.changes import describe_change_of_python, describe_changes
from sweeps.folders.study_state import StudyState
from sweeps.planning.runs import Run, identity_in
from sweeps.planning.study import Study

# A run's size, variant and seed.
type Place = tuple[str, str, int]


def warn_of_departures(state: StudyState) -> None:
    """Names the finished runs of the last sweep that this one no longer reports, why, and how to keep them.

    Call it after `StudyState.update`, and before the manifest of the last sweep is replaced.
    """
    previous = StudyManifest.read_if_intact(state.folder)
    if previous is None:
        return
    successors = _successors(previous.runs, state)
    staying = {run.identity for run in [*state.settled_runs(), *successors.values()]}
    runs = _finished_but_not_in(previous.runs, staying, state)
    if not runs:
        return
    count = "1 finished run leaves" if len(runs) == 1 else f"{len(runs)} finished runs leave"
    lines = [f"{count} results.csv and the report, as the study has changed since its last sweep:"]
    lines += _list_by_cell(runs)
    lines += _explain_retraining(runs, successors, state)
    trials = _departing_trials(previous, state)
    if trials:
        lines.append(f"{len(trials)} finished trial(s) leave tuning.csv too.")
    lines.append(
        f"Nothing is deleted from {state.folder / RUNS}. To keep the tables whole, sweep again with "
        f"{_what_to_restore(runs, state.study)}: no finished run is trained twice. To have both sets of tables, give "
        "the changed study an --out of its own."
    )
    warn("\n".join(lines))


def runs_awaiting_tuning(state: StudyState) -> list[PlannedRun]:
    """Returns the finished runs of the last sweep that stay only if the trials still to come choose as before.

    Call it when `warn_of_departures` is called, which cannot yet name them.
    """
    previous = StudyManifest.read_if_intact(state.folder)
    if previous is None:
        return []
    settled = {run.identity for run in state.settled_runs()}
    expected = {run.identity for run in _successors(previous.runs, state).values()}
    unsettled = _finished_but_not_in(previous.runs, settled, state)
    return [entry for entry in unsettled if entry.folder and identity_in(entry.folder) in expected]


def warn_of_new_choices(awaiting: Sequence[PlannedRun], state: StudyState) -> None:
    """Names those of `runs_awaiting_tuning` that the sweep has replaced, as their trials chose other values."""
    successors = _successors(awaiting, state)
    runs = _finished_but_not_in(awaiting, {run.identity for run in successors.values()}, state)
    if not runs:
        return
    lines = [f"tuning now chooses other values, so {len(runs)} finished run(s) left results.csv and the report:"]
    lines += _list_by_cell(runs)
    lines.append(f"Nothing is deleted from {state.folder / RUNS}.")
    warn("\n".join(lines))


def _successors(previous_runs: Sequence[PlannedRun], state: StudyState) -> dict[Place, Run]:
    """Returns the run that now takes the place of each earlier one, where the study still has that place."""
    earlier = {_place(entry): entry for entry in previous_runs}
    successors = {}
    for run, is_settled in state.reported():
        place = (run.config.size_name, run.config.variant, run.config.seed)
        if place in earlier:
            successors[place] = run if is_settled else _with_earlier_choices(run, earlier[place], state.study)
    return successors


def _with_earlier_choices(untuned: Run, earlier: PlannedRun, study: Study) -> Run:
    """Tuning has yet to settle this run, and may well choose as it did before."""
    try:
        return study.run(earlier.size, earlier.variant, earlier.seed, earlier.lr, earlier.settings)
    except UserError:  # The study no longer admits those choices.
        return untuned


def _explain_retraining(runs: Sequence[PlannedRun], successors: Mapping[Place, Run], state: StudyState) -> list[str]:
    """Says how many of the departing runs are trained anew, and for which changes."""
    untuned = {run.identity for run, is_settled in state.reported() if not is_settled}
    retrained = 0
    changes: collections.Counter[str] = collections.Counter()
    for entry in runs:
        successor = successors.get(_place(entry))
        if successor is None:
            continue
        retrained += not state.is_done(successor)
        changes.update(_changes_since(entry, successor, state, is_untuned=successor.identity in untuned))
    if not changes:
        return []
    lines = [f"This sweep trains {retrained} of them anew. What has changed, and in how many runs:"]
    return lines + [f"- {change} ({count})" for change, count in changes.most_common()]


def _changes_since(entry: PlannedRun, successor: Run, state: StudyState, is_untuned: bool) -> list[str]:
    assert entry.folder is not None, "Only a run with a folder can have finished."
    folder = state.folder / RUNS / entry.folder
    record = RunRecord.read_if_intact(folder)
    result = Result.read_if_intact(folder)
    if record is None or result is None:
        return ["unknown, as its records are lost"]
    old = dict(record.defining_settings)
    new = dict(successor.defining_settings)
    if is_untuned:
        # Its present values are not those that it will train with.
        for key in ("optimizer.lr", *entry.settings):
            old.pop(key, None)
            new.pop(key, None)
    return describe_changes(old, new) + describe_change_of_python(result, successor)


def _place(entry: PlannedRun) -> Place:
    return entry.size, entry.variant, entry.seed


def _departing_trials(previous: StudyManifest, state: StudyState) -> list[PlannedRun]:
    current = {trial.identity for trial in state.tuning.trials}
    # The grid of a size that is not settled may still grow to take its old trials in.
    open_sizes = {run.config.size_name for run, is_settled in state.reported() if not is_settled}
    return [trial for trial in _finished_but_not_in(previous.trials, current, state) if trial.size not in open_sizes]


def _finished_but_not_in(entries: Iterable[PlannedRun], identities: set[str], state: StudyState) -> list[PlannedRun]:
    """Runs are compared by identity, so one whose size or variant was only renamed stays."""
    return [
        entry
        for entry in entries
        if entry.folder and state.has_finished(entry.folder) and identity_in(entry.folder) not in identities
    ]


def _list_by_cell(runs: Sequence[PlannedRun]) -> list[str]:
    seeds_by_cell: dict[str, list[int]] = {}
    for run in runs:
        seeds_by_cell.setdefault(f"{run.size} {run.variant}", []).append(run.seed)
    return [f"  {cell}: {_named('seed', seeds)}" for cell, seeds in seeds_by_cell.items()]


def _what_to_restore(runs: Sequence[PlannedRun], study: Study) -> str:
    """Names what the study has lost: entries of its three lists, and for any other run its settings."""
    config = study.config
    lost: dict[str, Sequence[object]] = {
        "seed": [run.seed for run in runs if run.seed not in config.seeds],
        "size": [run.size for run in runs if run.size not in study.sizes],
        "variant": [run.variant for run in runs if run.variant not in config.variants],
    }
    parts = [_named(kind, names) for kind, names in lost.items() if names]
    if any(run.seed in config.seeds and (run.size, run.variant) in study.cells for run in runs):
        parts.append("the earlier settings and data")
    return " and ".join(parts) + " back in the study"


def _named(kind: str, names: Iterable[object]) -> str:
    """Returns `seed 1` or `seeds 1, 2`."""
    distinct = list(dict.fromkeys(str(name) for name in names))
    plural = "s" if len(distinct) > 1 else ""
    return f"{kind}{plural} {', '.join(distinct)}"
