"""A run's downstream scores, as `attnres evaluate` stores them."""

from typing import ClassVar

import pydantic

from attnres_jax.records.files import CheckedRecord, Record


class TaskScore(Record):
    """The result of one task of lm-evaluation-harness."""

    metrics: dict[str, float]
    """The task's numbers under the harness's names, such as `acc` and `acc_stderr`."""

    num_fewshot: int | None
    """The number of examples in each prompt, or None for the task's own."""

    limit: int | None
    """How many of the task's questions were asked, or None for all."""


class Scores(CheckedRecord):
    """Everything that a run has been scored on. Each evaluation adds to it."""

    FILE: ClassVar[str] = "scores.json"
    # An evaluation writes the file anew, and must keep what it does not know.
    model_config = pydantic.ConfigDict(extra="allow")

    bits_per_byte: float | None
    """The validation loss per byte of text. It is None if the corpus was not at hand."""

    tasks: dict[str, TaskScore]

    def by_name(self) -> dict[str, float]:
        """Returns each score under a name that tells how it was taken, so that unlike scores never share a row."""
        named = {}
        if self.bits_per_byte:
            named["bits per byte"] = self.bits_per_byte
        for task, score in self.tasks.items():
            conditions = ""
            if score.num_fewshot is not None:
                conditions += f", num_fewshot {score.num_fewshot}"
            if score.limit is not None:
                conditions += f", limit {score.limit}"
            for metric, value in score.metrics.items():
                if "stderr" not in metric:
                    named[f"{task} {metric}{conditions}"] = value
        return named
