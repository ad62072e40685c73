"""A whole sweep: training what a study's folder lacks, then writing its tables and its report."""

import collections
import dataclasses
from pathlib import Path

import analysis
from analysis.api import fit_study
from analysis.fits.base import TooFewError
from analysis.sources.study_folder import read_study, write_results
from attnres_jax.base.messages import note, warn
from attnres_jax.records import leases
from attnres_jax.records.outputs import Written, write_outputs
from attnres_jax.records.status import Status
from attnres_jax.records.study import REPORT
from sweeps.folders.study_claim import claim_for_study
from sweeps.folders.study_state import StudyState
from sweeps.planning.runs import warn_of_repetition
from sweeps.planning.study import Study, warn_of_design
from sweeps.process.stop_request import StopRequest
from sweeps.running.driver import Driver
from sweeps.running.revisions import with_revisions
from sweeps.running.scoring import finished_runs, score_further_sets


@dataclasses.dataclass(frozen=True)
class Conclusion:
    """What came of a sweep."""

    folder: Path
    """The study's folder."""

    unfinished: dict[Status, int]
    """How many reported runs diverged, failed or are missing. It is empty if all have finished."""

    result: analysis.Analysis | None = None
    """The fits and verdicts. It is None if too few runs finished, or another host or worker writes the report."""

    page: Path | None = None
    """The report of `result`."""

    def describe_unfinished(self) -> str:
        """Says how many reported runs did not finish, and where to look."""
        counts = ", ".join(f"{count} {status}" for status, count in self.unfinished.items())
        return f"not every reported run finished: {counts}. See `attnres status {self.folder}`."


def sweep(study: Study, folder: Path, stop: StopRequest | None = None) -> Conclusion:
    """Trains a study's missing runs in child processes, then fits and reports. Calling it again resumes it.

    Args:
        study: The study, from `load_study`.
        folder: A new or empty folder, or one that holds this study. For a URL, pass what `locate` returns.
        stop: Is asked from time to time whether to save and stop.

    Raises:
        StoppedError: `stop` asked for it, and the current run is saved.
        UserError: The folder holds something else or is in use by another study, or a run does not fit the devices.
    """
    warn_of_repetition(study.reported_runs())
    warn_of_design(study)
    stop = stop or StopRequest()
    # A probe takes the code's fingerprints, and runs whose code was edited get new identities.
    state = StudyState(with_revisions(study, folder, stop), folder)
    driver = Driver(state, stop)
    state.prepare_folder()
    with claim_for_study(state.study, folder):
        driver.sweep()
        if driver.has_left:
            note("Other workers have all the runs that are left, and the last of them will write the report.")
            return Conclusion(folder, {})
        score_further_sets(finished_runs(state), stop)
        if not driver.is_leader:
            return Conclusion(folder, _count_unfinished(state))
        return conclude(state)


def conclude(state: StudyState) -> Conclusion:
    """Writes the tables and the report of a study that has been swept."""
    return dataclasses.replace(write_conclusion(state.folder), unfinished=_count_unfinished(state))


def write_conclusion(folder: Path) -> Conclusion:
    """Writes a study's tables and, if enough of its runs have finished, its report."""
    report_folder = folder / REPORT
    with leases.wait_for(folder):  # Several sweeps of the study may end together.
        write_results(read_study(folder), folder)
        try:
            result = fit_study(folder)
        except TooFewError as error:
            warn(str(error))
            if Written.read_if_intact(report_folder):
                write_outputs(report_folder, {})  # The earlier report would pass for that of these tables.
            elif report_folder.exists():
                warn(f"{report_folder} is from an earlier sweep.")
            return Conclusion(folder, {})
        return Conclusion(folder, {}, result, page=result.save(report_folder))


def _count_unfinished(state: StudyState) -> dict[Status, int]:
    counts: collections.Counter[Status] = collections.Counter()
    for run, is_settled in state.reported():
        outcome = state.outcome(run) if is_settled else None
        if outcome is None:
            counts[Status.MISSING] += 1
        elif outcome.status != Status.FINISHED:
            counts[outcome.status] += 1
    return dict(counts)
