"""A trained run as a model of EleutherAI's lm-evaluation-harness. Importing this needs the `evaluate` extra."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager

from attnres_jax.base.errors import UserError, suggest
from attnres_jax.data.tokenizers import Tokenizer, encode_prompt
from attnres_jax.inference.generation import Continuation, Ids, StopRule
from attnres_jax.inference.questions import BlankModel, Questions, read_questions
from attnres_jax.inference.scoring import Predictor
from attnres_jax.records.scores import RIGHT_ANSWERS, TaskScore

# They are named one by one, since the tag `mgsm_cot_native` also covers the set that reasons in English.
_MGSM_LANGUAGES = ("bn", "de", "en", "es", "fr", "ja", "ru", "sw", "te", "th", "zh")
# The paper's benchmarks by their names in the harness, which has no CMath.
PAPER_TASKS = (
    "mmlu",
    "mmlu_pro",
    "gpqa_diamond_n_shot",
    "bbh",
    "arc_challenge",
    "hellaswag",
    "triviaqa",
    "gsm8k",
    *(f"mgsm_native_cot_{language}" for language in _MGSM_LANGUAGES),
    "hendrycks_math",
    "humaneval",
    "mbpp",
    "cmmlu",
    "ceval-valid",
)
# The limit of a task that sets none.
MAX_NEW_TOKENS = 256
# A metric beyond this has overflowed, and is left out like one that is not finite.
_LARGEST_METRIC = 1e300


class HarnessModel(LM):
    """Answers the harness's three kinds of request, which come as text, with a model that deals in tokens."""

    def __init__(self, predictor: Predictor, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.predictor = predictor
        self.tokenizer = tokenizer

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        """Returns the log probability of each continuation after its prompt, and whether it is the greedy one."""
        pairs = [self._encode_pair(*request.args) for request in requests]
        return [(found.log_probability, found.is_greedy) for found in self.predictor.log_likelihoods(pairs)]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        """Returns the log probability of each whole text."""
        pairs = [self._encode_pair("", request.args[0]) for request in requests]
        return [found.log_probability for found in self.predictor.log_likelihoods(pairs)]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        """Returns the greedy continuation of each prompt, up to a separator or the limits that its request sets."""
        continuations = []
        for request in requests:
            prompt = encode_prompt(self.tokenizer, request.args[0])
            continuations.append(Continuation(prompt, _stop_rule(request.args[1]), self.tokenizer))
        self.predictor.generate(continuations)
        return [continuation.text for continuation in continuations]

    def bits_per_byte(self, pairs: Sequence[tuple[str, str]]) -> float:
        """Returns the bits that the continuations take after their prompts, over their bytes."""
        found = self.predictor.log_likelihoods([self._encode_pair(*pair) for pair in pairs])
        scored_bytes = sum(len((prompt + answer).encode()) - len(prompt.rstrip().encode()) for prompt, answer in pairs)
        return -sum(one.log_probability for one in found) / math.log(2) / scored_bytes

    def _encode_pair(self, prompt: str, continuation: str) -> tuple[Ids, Ids]:
        """As in the harness's own models, spaces at the end of the prompt belong to the continuation."""
        prompt_tokens = encode_prompt(self.tokenizer, prompt.rstrip())
        all_tokens = encode_prompt(self.tokenizer, prompt + continuation)
        return prompt_tokens, all_tokens[len(prompt_tokens) :]


@dataclasses.dataclass
class TaskRunner:
    """A choice of the harness's tasks, and the conditions under which they are run.

    Making it checks the names, so that a mistyped one is noticed before any model is scored.
    """

    tasks: Sequence[str]
    """The names of the tasks. The name `paper` is replaced by `PAPER_TASKS`."""

    task_folder: str | None = None

    num_fewshot: int | None = None
    """The number of examples in each prompt, or None for each task's own."""

    limit: int | None = None
    """How many of each task's questions to ask, or None for all."""

    run_code: bool = False
    """Whether tasks may execute what the model writes."""

    def __post_init__(self) -> None:
        self.tasks = _expand_paper(self.tasks)
        self._questions: dict[str, dict[str, Questions]] = {}
        # Indexing the harness's own thousands of tasks is slow, and needless for local ones.
        self._manager = TaskManager(include_path=self.task_folder, include_defaults=False)
        if self._unknown_tasks():
            self._manager = TaskManager(include_path=self.task_folder)
        unknown = self._unknown_tasks()
        if unknown:
            raise UserError(f"The harness has no task '{unknown[0]}'. {suggest(unknown[0], self._manager.all_tasks)}")

    def read_questions(self) -> None:
        """Runs each task without a model. That finds its faults early, and tells which stored scores still hold."""
        for task in self.tasks:
            found = self._run(BlankModel(), task, log_samples=True)
            members = self._manager.load(task)["tasks"]
            # A name that has no score of its own, as a tag has none, gives its members'.
            has_score = bool(_metrics(found["results"].get(task, {})))
            scored = {task: members} if has_score else {name: {name: one} for name, one in members.items()}
            self._questions[task] = {name: read_questions(its, found["samples"]) for name, its in scored.items()}

    def lacking(self, scores: Mapping[str, TaskScore]) -> list[str]:
        """Returns the tasks that are not among `scores` with these questions and conditions."""
        stored = {(name, one.fingerprint, one.num_fewshot, one.limit) for name, one in scores.items()}
        return [
            task
            for task, by_name in self._questions.items()
            if any((name, one.fingerprint, self.num_fewshot, self.limit) not in stored for name, one in by_name.items())
        ]

    def score(self, model: HarnessModel, task: str) -> dict[str, TaskScore]:
        """Runs one task whose questions have been read, and returns its scores by name."""
        found = self._run(model, task, log_samples=False)
        scores = {}
        for name, questions in self._questions[task].items():
            metrics = _metrics(found["results"][name])
            directions = found["higher_is_better"].get(name, {})
            higher_is_better = [metric for metric in metrics if directions.get(metric.partition(",")[0])]
            if questions.right_answers:
                metrics[RIGHT_ANSWERS] = model.bits_per_byte(questions.right_answers)
            scores[name] = TaskScore(
                metrics=metrics,
                num_fewshot=self.num_fewshot,
                limit=self.limit,
                fingerprint=questions.fingerprint,
                higher_is_better=higher_is_better,
                questions=questions.number,
                chance=questions.chance,
            )
        return scores

    def _run(self, model: LM, task: str, log_samples: bool) -> Mapping[str, Any]:
        try:
            found = simple_evaluate(
                model,
                tasks=[task],
                task_manager=self._manager,
                log_samples=log_samples,
                num_fewshot=self.num_fewshot,
                limit=self.limit,
                confirm_run_unsafe_code=self.run_code,
            )
        except UserError:
            raise
        except (OSError, ValueError) as error:  # Data that cannot be fetched, or code that may not run.
            raise UserError(f"The harness could not run '{task}': {str(error).splitlines()[0]}") from None
        assert found is not None
        return found

    def _unknown_tasks(self) -> list[str]:
        return sorted(set(self.tasks) - set(self._manager.all_tasks))


def _expand_paper(names: Sequence[str]) -> list[str]:
    tasks: list[str] = []
    for name in names:
        tasks += PAPER_TASKS if name == "paper" else [name]
    return tasks


def _stop_rule(options: Mapping[str, Any]) -> StopRule:
    """Translates a task's `generation_kwargs`. The rule sets no context, since the predictor slides it."""
    if options.get("do_sample") and options.get("temperature", 1) > 0:
        raise UserError("This task asks for sampling, and only greedy generation is supported.")
    # Tasks give their limit under any of four names, which the harness knows.
    usual = normalize_gen_kwargs({**options, "until": options.get("until") or []}, MAX_NEW_TOKENS)
    return StopRule(usual["max_gen_toks"], stop_strings=usual["until"])


def _metrics(result: Mapping[str, Any]) -> dict[str, float]:
    """Picks the numbers from a task's result. The harness calls them `METRIC,FILTER`, where `none` is no filter."""
    metrics = {}
    for key, value in result.items():
        if "," in key and isinstance(value, int | float) and abs(value) < _LARGEST_METRIC:
            metrics[key.removesuffix(",none")] = float(value)
    return metrics
