"""Keeping a study's results from before it changed, so that they can be fitted while the new runs train, and after."""

from analysis.sources.study_folder import read_study, write_results
from attnres_jax.base.messages import note
from attnres_jax.records.outcomes import EARLIER, earlier_versions
from attnres_jax.records.study import StudyManifest
from sweeps.folders.study_state import StudyState
from sweeps.planning.runs import identity_in


def keep_earlier_results(previous: StudyManifest, state: StudyState) -> None:
    """Writes the last sweep's tables to `earlier/NUMBER`, if the next manifest would leave out a finished run."""
    finished = {identity_in(run.folder) for run in previous.runs if run.folder and state.has_finished(run.folder)}
    still_reported = {run.identity for run in state.settled_runs()}
    if finished <= still_reported:
        return

    versions = earlier_versions(state.folder)
    if versions and StudyManifest.read_if_intact(versions[-1]) == previous:
        # A sweep was stopped between this step and replacing the manifest.
        folder = versions[-1]
    else:
        number = int(versions[-1].name) + 1 if versions else 1
        folder = state.folder / EARLIER / str(number)
    folder.mkdir(parents=True, exist_ok=True)
    write_results(read_study(state.folder), folder)
    previous.write(folder)
    note(f"The results so far are kept, and `attnres fit {folder}` fits them.")
