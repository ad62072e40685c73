"""What a task of lm-evaluation-harness asks, apart from any model: its right answers, its chance and its fingerprint.

The bits per byte of the right answers fall smoothly with compute, long before the accuracy leaves chance (Heineman et
al., arXiv 2508.13144). Importing this needs the `evaluate` extra.
"""

import hashlib
import json
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

# A question as the harness logs it.
type Sample = Mapping[str, Any]


class BlankModel(LM):
    """Answers at once. Running a task on it makes the harness log the very prompts that a real model will get."""

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        return [(-1.0, False)] * len(requests)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        return [-1.0] * len(requests)

    def generate_until(self, requests: list[Instance]) -> list[str]:
        return [""] * len(requests)


class Questions(NamedTuple):
    """Those of one task, or of all the tasks of a group."""

    fingerprint: str
    number: int

    chance: float
    """The share that a guess gets right. It is 0 where there is nothing to choose from."""

    right_answers: list[tuple[str, str]]
    """Each prompt with its right continuation. A question without one is left out."""


def read_questions(tasks: Mapping[str, Any], samples: Mapping[str, Sequence[Sample]]) -> Questions:
    """Returns the questions of the harness's `tasks` together, from the `samples` that it logged under their names."""
    asked = []
    chances = []
    right_answers = []
    for name, task in sorted(tasks.items()):
        # A question is logged once for each of the task's filters.
        for sample in {sample["doc_id"]: sample for sample in samples[name]}.values():
            asked.append([sample["arguments"], sample["target"], sorted(sample["metrics"])])
            right, chance = _right_requests(task, sample)
            chances.append(chance)
            right_answers += [(prompt, answer) for prompt, answer in right[:1] if answer.strip()]
    fingerprint = hashlib.sha256(json.dumps(asked, default=str).encode()).hexdigest()[:16]
    return Questions(fingerprint, len(asked), statistics.fmean(chances), right_answers)


def _right_requests(task: Any, sample: Sample) -> tuple[list[tuple[str, str]], float]:
    """Returns the right pairs of a prompt and a continuation, and the chance of guessing one."""
    requests = sample["arguments"]
    target = sample["target"]
    if task.OUTPUT_TYPE == "loglikelihood":
        return requests, 0.0
    if task.OUTPUT_TYPE == "generate_until":
        answers = target if isinstance(target, list) else [target]
        return [(requests[0][0], f"{task.config.target_delimiter}{answer}") for answer in answers], 0.0
    if task.OUTPUT_TYPE != "multiple_choice":
        return [], 0.0  # The harness itself gives the bits per byte of whole texts.

    choices = task.doc_to_choice(sample["doc"])
    # Where the prompts are the choices, as in WinoGrande, the harness has the right one's number in place of the text.
    gold = task.doc_to_text(sample["doc"]) if task.multiple_input else target
    golds = gold if isinstance(gold, list) else [gold]
    right = [requests[index] for index, choice in enumerate(choices) if index in golds or choice in golds]
    return right, len(right) / len(choices)
