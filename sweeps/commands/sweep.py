"""`attnres sweep`."""

from collections.abc import Sequence

import analysis
from analysis.fits.base import TooFewError
from analysis.study_folder import read_study, write_results
from sweeps import folders
from sweeps.commands.fit import REPORT, publish
from sweeps.driver import Driver, StoppedError
from sweeps.layering import read_document
from sweeps.output import note, warn
from sweeps.runs import repetition_warning
from sweeps.stopping import StopRequest
from sweeps.study import load_study


def sweep(source: str, out: str, assignments: Sequence[str]) -> int:
    folder = folders.local_folder(out)
    study = load_study(read_document(source, ["studies"]), assignments)
    stop = StopRequest()
    driver = Driver(study, folder, stop)
    warn(repetition_warning(study.reported_runs()))
    try:
        driver.sweep()
    except StoppedError:
        note("Stopped and saved. Run the same command to resume.")
        return stop.exit_status
    runs = read_study(folder)
    write_results(runs, folder)
    try:
        publish(analysis.fit(folder), folder / REPORT)
    except TooFewError as error:
        warn(str(error))
        if (folder / REPORT).exists():
            warn(f"{folder / REPORT} is from an earlier sweep.")
    unfinished = runs.frame.status[runs.frame.status != "finished"].value_counts()
    if len(unfinished):
        counts = ", ".join(f"{count} {status}" for status, count in unfinished.items())
        note(f"error: not every reported run finished: {counts}. See `attnres status {out}`.")
    return 1 if len(unfinished) else 0
