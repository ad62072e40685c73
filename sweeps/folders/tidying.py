"""Putting a study's folder in order before a sweep changes it."""

from attnres_jax.records.code import CodeRecord
from attnres_jax.records.study import StudyManifest
from sweeps.folders.departures import warn_of_departures
from sweeps.folders.earlier import keep_earlier_results
from sweeps.folders.recovery import rebuild_announcement
from sweeps.folders.run_files import store_plugins
from sweeps.folders.study_state import StudyState


def put_in_order(state: StudyState) -> None:
    """Mends the records of runs that are done, says what has changed in the study, and keeps its earlier results.

    One host calls it, after `StudyState.update` and before the manifest of the last sweep is replaced. A run that is
    not done is mended by the worker that takes it up.
    """
    for run in state.tuning.trials + state.settled_runs():
        if state.is_done(run):
            rebuild_announcement(run, state.folder_of(run))
            store_plugins(run, state.folder_of(run))
            if run.code is not None and CodeRecord.read_if_intact(state.folder_of(run)) is None:
                run.code.write(state.folder_of(run))
    warn_of_departures(state)
    previous = StudyManifest.read(state.folder)
    if previous is not None:
        keep_earlier_results(previous, state)
