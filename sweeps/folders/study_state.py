"""A study's folder: where each run lives, which results are known, and what those call for next.

This is how a study resumes. Its runs are matched with the folders under `runs/` by identity, so whatever is already
done there is not trained again. `resuming.py` goes on from there for a single run.
"""

from collections.abc import Mapping
from pathlib import Path

from attnres_jax.base.errors import UserError
from attnres_jax.records.run import Outcome
from attnres_jax.records.status import Status
from attnres_jax.records.study import RUNS, PlannedRun, StudyManifest
from sweeps.folders.recovery import claim_study_folder
from sweeps.planning.horizons import group_by_trunk
from sweeps.planning.runs import Run, identity_in
from sweeps.planning.study import Study
from sweeps.planning.tuning import ReportedRun, Tuning, loss_of_outcome, reported_runs, tune


class StudyState:
    """What is known of a study's folder. It knows no results until `update` gives it some."""

    def __init__(self, study: Study, folder: Path) -> None:
        self.study = study
        self.folder = folder
        self.tuning = Tuning(trials=[], choices={})
        self._outcomes: Mapping[str, Outcome | None] = {}
        self._is_prepared = False
        self._folder_names: dict[str, str] = {}
        self._branches: Mapping[str, list[Run]] | None = None

    def prepare_folder(self) -> None:
        """Makes the folder if need be, and refuses one that holds a study of another name, or something else."""
        if self._is_prepared:
            return
        claim_study_folder(self.folder)
        stored = StudyManifest.read(self.folder)
        if stored is not None and stored.name != self.study.config.name:
            other = f"the study '{stored.name}'" if stored.name else "another study"
            raise UserError(f"{self.folder} holds {other}. Choose a new folder.")
        self._is_prepared = True

    def update(self, outcomes: Mapping[str, Outcome | None]) -> None:
        """Takes what `read_outcomes` gives, and works out where tuning stands. A group's hosts take the leader's."""
        self._outcomes = outcomes
        # Folders are found by identity, so that renaming a size or a variant trains nothing again.
        self._folder_names |= {identity_in(name): name for name in outcomes}
        self.tuning = tune(self.study, lambda trial: loss_of_outcome(self.outcome(trial)))
        self._branches = None

    def folder_of(self, run: Run) -> Path:
        """Returns the folder that holds the run, or will. Runs of one identity share it."""
        name = self._folder_names.setdefault(run.identity, run.folder_name)
        return self.folder / RUNS / name

    def trunk_folders(self, run: Run) -> list[Path]:
        """Returns the folders of the study's other runs that have this run's trunk, shortest first."""
        if run.trunk is None:
            return []
        if self._branches is None:
            self._branches = group_by_trunk(self.settled_runs())
        branches = self._branches.get(run.trunk, [])
        return [self.folder_of(branch) for branch in branches if branch.account.steps != run.account.steps]

    def outcome(self, run: Run) -> Outcome | None:
        """Returns how the run ended, or None if it has not."""
        return self._outcomes.get(self.folder_of(run).name)

    def has_finished(self, folder_name: str) -> bool:
        """Tells whether a folder under `runs/` holds a finished run, be it one of this study's or not."""
        outcome = self._outcomes.get(folder_name)
        return outcome is not None and outcome.status == Status.FINISHED

    def is_announced(self, run: Run) -> bool:
        """Tells whether the run has a folder yet, which it gets when it is handed to a worker or a scheduler."""
        return self.folder_of(run).name in self._outcomes

    def is_done(self, run: Run) -> bool:
        """Tells whether the run has finished or diverged."""
        outcome = self.outcome(run)
        return outcome is not None and outcome.is_done

    def reported(self) -> list[ReportedRun]:
        """Returns all reported runs in the study's order."""
        return reported_runs(self.study, self.tuning)

    def settled_runs(self) -> list[Run]:
        """Returns the reported runs that can be trained, as tuning has settled them."""
        return [run for run, is_settled in self.reported() if is_settled]

    def write_manifest(self) -> None:
        """Writes study.json, from which `status` and the analysis learn which folders belong to the study."""
        config = self.study.config
        settings = config.model_dump(mode="json")
        settings["baseline"] = config.baseline_name
        manifest = StudyManifest(
            **settings,
            runs=[self._entry(run, is_settled) for run, is_settled in self.reported()],
            trials=self._trial_entries(),
            learning_rates=list(self.tuning.choices.values()),
        )
        manifest.write(self.folder)

    def _trial_entries(self) -> list[PlannedRun]:
        entries = [self._entry(trial, is_settled=True) for trial in self.tuning.trials]
        pairs = zip(entries, self.tuning.searched, strict=True)
        return [entry.model_copy(update={"searched": searched}) for entry, searched in pairs]

    def _entry(self, run: Run, is_settled: bool) -> PlannedRun:
        facts = run.describe().to_json()
        if run.tuned:
            facts["settings"] = run.tuned
        if is_settled:
            return PlannedRun(**facts, folder=self.folder_of(run).name)
        facts["lr"] = None
        return PlannedRun(**facts, folder=None)
