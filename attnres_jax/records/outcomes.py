"""How the runs in a study's folder ended, read so that one damaged record blocks no other."""

from pathlib import Path

from attnres_jax.records.run import Outcome, Result
from attnres_jax.records.study import RUNS, StudyManifest

EARLIER = "earlier"


def run_folders(study_folder: Path) -> list[Path]:
    """Returns the folder of each run that was ever started in a study, whether or not the study still reports it."""
    runs = study_folder / RUNS
    if not runs.is_dir():
        return []
    return sorted(folder for folder in runs.iterdir() if folder.is_dir())


def read_outcome(run_folder: Path) -> Outcome | None:
    """Returns how a run ended. It is None until the run ends, and if its result is damaged."""
    result = Result.read_if_intact(run_folder)
    if result is None:
        return None
    return Outcome(status=result.status, val_loss=result.val_loss)


def read_outcomes(study_folder: Path) -> dict[str, Outcome | None]:
    """Returns `read_outcome` of each run that was ever started in a study, by the name of its folder."""
    return {folder.name: read_outcome(folder) for folder in run_folders(study_folder)}


def earlier_versions(study_folder: Path) -> list[Path]:
    """Returns the folders that hold a study's tables from before each change to it, the oldest first."""
    manifests = (study_folder / EARLIER).glob(f"*/{StudyManifest.FILE}")
    folders = [manifest.parent for manifest in manifests if manifest.parent.name.isdecimal()]
    return sorted(folders, key=lambda folder: int(folder.name))
