"""`attnres sweep`."""

import collections
from collections.abc import Sequence

import analysis
from analysis.fits.base import TooFewError
from analysis.sources.study_folder import read_study, write_results
from attnres_jax import records
from sweeps.cli._fit import REPORT, publish
from sweeps.cli.output import note, warn
from sweeps.planning.layering import read_document
from sweeps.planning.runs import repetition_warning
from sweeps.planning.study import load_study
from sweeps.running.driver import Driver, StoppedError
from sweeps.running.ledger import Ledger
from sweeps.running.stopping import StopRequest


def sweep(source: str, out: str, assignments: Sequence[str]) -> int:
    study = load_study(read_document(source, ["studies"]), assignments)
    driver = Driver(Ledger(study, records.locate(out)), StopRequest())
    warn(repetition_warning(study.reported_runs()))
    try:
        driver.sweep()
    except StoppedError:
        note("Stopped and saved. Run the same command to resume.")
        return driver.stop.exit_status
    return conclude(driver.ledger, driver.is_leader)


def conclude(ledger: Ledger, is_leader: bool) -> int:
    """Writes the results and the report, and gives the exit status."""
    folder = ledger.folder
    if is_leader:
        write_results(read_study(folder), folder)
        try:
            publish(analysis.fit(folder), folder / REPORT)
        except TooFewError as error:
            warn(str(error))
            if (folder / REPORT).exists():
                warn(f"{folder / REPORT} is from an earlier sweep.")
    outcomes = [ledger.outcome(run) if run else None for run in ledger.reported()]
    unfinished = collections.Counter(outcome["status"] if outcome else "missing" for outcome in outcomes)
    del unfinished["finished"]
    if unfinished:
        counts = ", ".join(f"{count} {status}" for status, count in unfinished.items())
        note(f"error: not every reported run finished: {counts}. See `attnres status {folder}`.")
    return 1 if unfinished else 0
