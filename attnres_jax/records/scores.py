"""A run's scores beyond its validation loss. They can be added at any time, and are no part of its identity."""

from pathlib import Path
from typing import Any, ClassVar, Self

import pydantic

from attnres_jax.records import leases
from attnres_jax.records.files import CheckedRecord, Record
from attnres_jax.records.run import EvalScore, Result

# The name of a task's bits per byte on its right answers, among its metrics.
RIGHT_ANSWERS = "bpb"


class TaskScore(Record):
    """The result of one task of lm-evaluation-harness."""

    metrics: dict[str, float]
    """The task's numbers under the harness's names, such as `acc` and `acc_stderr`, and `RIGHT_ANSWERS`."""

    num_fewshot: int | None
    """The number of examples in each prompt, or None for the task's own."""

    limit: int | None
    """How many of the task's questions were asked, or None for all."""

    fingerprint: str | None = None
    """A hash of the task's prompts, answers and metrics. The earliest scores lack this field and those below."""

    higher_is_better: list[str] = pydantic.Field(default_factory=list)
    """The metrics of which more is better."""

    questions: int | None = None

    chance: float | None = None
    """The share of the questions that a guess gets right."""

    @property
    def conditions(self) -> str:
        """What was asked for beyond the task's own settings, in words."""
        asked = {"num_fewshot": self.num_fewshot, "limit": self.limit}
        return ", ".join(f"{name} {value}" for name, value in asked.items() if value is not None)


class Scores(CheckedRecord):
    """Everything that a run has been scored on. Each evaluation adds to it."""

    FILE: ClassVar[str] = "scores.json"
    # An evaluation writes the file anew, and must keep what it does not know.
    model_config = pydantic.ConfigDict(extra="allow")

    bits_per_byte: float | None
    """The validation loss per byte of text. It is None if the corpus was not at hand."""

    tasks: dict[str, TaskScore]

    corpora: dict[str, EvalScore] = pydantic.Field(default_factory=dict)
    """The further validation sets that it was scored on after its training."""

    loss_by_position: dict[int, float] = pydantic.Field(default_factory=dict)
    """The validation loss in parts of the context that double in length, by the last position of each."""

    @classmethod
    def of(cls, folder: Path) -> Self:
        """Returns a run's scores, which are none until it is evaluated."""
        return cls.read(folder) or cls(bits_per_byte=None, tasks={})

    @classmethod
    def add(cls, folder: Path, **found: Any) -> None:
        """Stores further scores of a run. Those of a mapping join the ones that are there."""
        with leases.wait_for(folder):  # A sweep and an evaluation may both be adding some.
            scores = cls.of(folder)
            joined = {key: getattr(scores, key) | one for key, one in found.items() if isinstance(one, dict)}
            scores.model_copy(update=found | joined).write(folder)

    def all_corpora(self, result: Result) -> dict[str, EvalScore]:
        """Returns `corpora`, together with those that the run was scored on as its training ended."""
        return (result.eval_corpora or {}) | self.corpora

    def by_name(self) -> dict[str, float]:
        """Returns each score under a name that tells how it was taken, so that unlike scores never share a row."""
        named = {"bits per byte": self.bits_per_byte} if self.bits_per_byte else {}
        for name, corpus in self.corpora.items():
            named[f"{name} loss"] = corpus.loss
            if corpus.bits_per_byte is not None:
                named[f"{name} bpb"] = corpus.bits_per_byte
        for task, score in self.tasks.items():
            for metric, value in score.metrics.items():
                if "stderr" not in metric:
                    named[score_label(task, metric, score.conditions)] = value
        return named


def score_label(name: str, measure: str, conditions: str) -> str:
    """Returns what tables call a score, such as `hellaswag acc, limit 100`."""
    return f"{name} {measure}, {conditions}" if conditions else f"{name} {measure}"
