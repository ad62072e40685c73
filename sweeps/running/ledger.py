"""A study's folder: where each run lives, which results are known, and what those call for next."""

import math
from pathlib import Path

from attnres_jax import records
from attnres_jax.base.errors import UserError
from sweeps.planning.runs import Run
from sweeps.planning.study import Study
from sweeps.planning.tuning import tune
from sweeps.running.execution import is_done


class Ledger:
    def __init__(self, study: Study, folder: Path) -> None:
        self.study, self.folder = study, folder
        self._names: dict[str, str] = {}

    def claim(self) -> None:
        stored = records.claim(self.folder, records.STUDY)
        if stored is not None and stored.get("name") != self.study.config.name:
            name = f"the study '{stored['name']}'" if stored.get("name") else "another study"
            raise UserError(f"{self.folder} holds {name}. Choose a new folder.")

    def update(self, outcomes: dict[str, records.Record | None]) -> None:
        """Takes what `records.read_outcomes` gives. The hosts of a group all take the leader's."""
        self._outcomes = outcomes
        # Found by identity, so that renaming a size or a variant trains nothing again.
        self._names |= {name.rpartition("-")[2]: name for name in outcomes}
        self.tuning = tune(self.study, self._loss_of)

    def folder_of(self, run: Run) -> Path:
        return self.folder / records.RUNS / self._names.setdefault(run.identity, run.folder_name)

    def outcome(self, run: Run) -> records.Record | None:
        return self._outcomes.get(self.folder_of(run).name)

    def is_done(self, run: Run) -> bool:
        return is_done(self.outcome(run))

    def reported(self) -> list[Run | None]:
        """None stands for a run whose learning rate is not settled yet."""
        runs = self.study.reported_runs()
        if self.study.config.tuning is None:
            return list(runs)
        cells = [(run.config.size_name, run.config.variant) for run in runs]
        return [
            self.study.run(*cell, run.config.seed, self.tuning.choices[cell].lr)
            if cell in self.tuning.choices
            else None
            for cell, run in zip(cells, runs, strict=True)
        ]

    def write_manifest(self) -> None:
        def entry(planned: Run, run: Run | None) -> records.Record:
            if run is None:
                return {**planned.describe(), "lr": None, "folder": None}
            return {**run.describe(), "folder": self.folder_of(run).name}

        config = self.study.config
        manifest = {
            **config.model_dump(mode="json"),
            "baseline": config.baseline_name,
            "runs": list(map(entry, self.study.reported_runs(), self.reported())),
            "trials": [entry(run, run) for run in self.tuning.trials],
            "learning_rates": self.tuning.describe(),
        }
        records.write(self.folder / records.STUDY, manifest)

    def _loss_of(self, run: Run) -> float | None:
        outcome = self.outcome(run)
        if outcome is None or outcome["status"] == "failed":
            return None
        return math.inf if outcome["status"] == "diverged" else outcome["val_loss"]
