"""Reading the records in one run's folder, so that a damaged one is named and blocks no other."""

from pathlib import Path
from typing import NamedTuple

from attnres_jax.records.files import DamagedRecordError, StoredRecord
from attnres_jax.records.metrics import METRICS, MetricsLine, read_metrics
from attnres_jax.records.run import Result, RunRecord
from attnres_jax.records.scores import Scores


class RunFolder(NamedTuple):
    """One run's folder, and the list that gains a sentence for each damaged file in it."""

    path: Path
    damage: list[str]

    def result(self) -> Result | None:
        """Returns how the run ended. It is None if it has not, or if that cannot be read."""
        self._read(RunRecord, "No result depends on it.")
        consequence = "The run counts as missing, until a sweep rebuilds it."
        result = self._read(Result, consequence)
        if result is not None and not self.path.name.endswith(result.identity):
            self.damage.append(f"{self.path / Result.FILE} is the result of another run. {consequence}")
            return None
        return result

    def scores(self) -> Scores | None:
        """Returns what `attnres evaluate` found, if anything."""
        return self._read(Scores, "Its scores are left out.")

    def metrics(self) -> list[MetricsLine]:
        """Returns the lines of the run's log that are intact."""
        try:
            return read_metrics(self.path, self.damage.append)
        except OSError as error:
            self.damage.append(f"{self.path / METRICS} cannot be read ({error.strerror}). Its curves are left out.")
            return []

    def _read[R: StoredRecord](self, kind: type[R], consequence: str) -> R | None:
        try:
            return kind.read(self.path)
        except DamagedRecordError as error:
            self.damage.append(f"{error.finding} {consequence}")
        except OSError as error:
            self.damage.append(f"{self.path / kind.FILE} cannot be read ({error.strerror}). {consequence}")
        return None
