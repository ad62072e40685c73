"""Putting a study's folder in order before a sweep changes it."""

from attnres_jax.records.code import CodeRecord
from attnres_jax.records.study import StudyManifest
from sweeps.folders.departures import warn_of_departures
from sweeps.folders.earlier import keep_earlier_results
from sweeps.folders.ledger import Ledger
from sweeps.folders.recovery import rebuild_announcement
from sweeps.folders.run_files import store_plugins


def put_in_order(ledger: Ledger) -> None:
    """Mends the records of runs that are done, says what has changed in the study, and keeps its earlier results.

    One host calls it, after `Ledger.update` and before the manifest of the last sweep is replaced. A run that is not
    done is mended by the worker that takes it up.
    """
    for run in ledger.tuning.trials + ledger.settled_runs():
        if ledger.is_done(run):
            rebuild_announcement(run, ledger.folder_of(run))
            store_plugins(run, ledger.folder_of(run))
            if run.code is not None and CodeRecord.read_if_intact(ledger.folder_of(run)) is None:
                run.code.write(ledger.folder_of(run))
    warn_of_departures(ledger)
    previous = StudyManifest.read(ledger.folder)
    if previous is not None:
        keep_earlier_results(previous, ledger)
