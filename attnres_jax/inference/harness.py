"""A trained run as a model of EleutherAI's lm-evaluation-harness."""

from collections.abc import Sequence
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.tasks import TaskManager

from attnres_jax import records
from attnres_jax.base.errors import UserError, suggest
from attnres_jax.data.tokenizers import Tokenizer, encode_prompt
from attnres_jax.inference.generation import Ids
from attnres_jax.inference.scoring import Predictor

# The paper's benchmarks by their names in the harness. It has no CMath.
PAPER_TASKS = (
    *("mmlu", "mmlu_pro", "gpqa_diamond_n_shot", "bbh", "arc_challenge", "hellaswag", "triviaqa", "gsm8k"),
    *("mgsm_cot_native", "hendrycks_math", "humaneval", "mbpp", "cmmlu", "ceval-valid"),
)
MAX_NEW_TOKENS = 256


class HarnessModel(LM):
    def __init__(self, predictor: Predictor, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.predictor, self.tokenizer = predictor, tokenizer
        self.separator = tokenizer.vocabulary.separator

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        return self.predictor.log_likelihoods([self._pair(*request.args) for request in requests])

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        pairs = [self._pair("", request.args[0]) for request in requests]
        return [total for total, _ in self.predictor.log_likelihoods(pairs)]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        options = [request.args[1] for request in requests]
        if any(one.get("do_sample") and one.get("temperature", 1) > 0 for one in options):
            raise UserError("This task asks for sampling, and only greedy generation is supported.")
        stops = [[until] if isinstance(until := one.get("until") or [], str) else until for one in options]

        def text_before_stop(number: int, ids: Ids) -> tuple[str, bool]:
            text = self.tokenizer.decode(ids)
            ends = [text.index(stop) for stop in stops[number] if stop and stop in text]
            return text[: min(ends, default=len(text))], bool(ends)

        def is_complete(number: int, ids: Ids) -> bool:
            is_full = len(ids) >= options[number].get("max_gen_toks", MAX_NEW_TOKENS)
            return is_full or self.separator in ids[-1:] or text_before_stop(number, ids)[1]

        prompts = [encode_prompt(self.tokenizer, request.args[0]) for request in requests]
        generated = self.predictor.generate(prompts, is_complete)
        return [text_before_stop(number, ids)[0] for number, ids in enumerate(generated)]

    def _pair(self, prompt: str, continuation: str) -> tuple[Ids, Ids]:
        """As in the harness's own models: spaces at the prompt's end belong to the continuation."""
        start, whole = (encode_prompt(self.tokenizer, text) for text in (prompt.rstrip(), prompt + continuation))
        return start, whole[len(start) :]


class Harness:
    def __init__(self, tasks: Sequence[str], task_folder: str | None, **options: Any) -> None:
        """`options` go to `simple_evaluate`. The name `paper` stands for `PAPER_TASKS`."""
        self.tasks = [task for name in tasks for task in (PAPER_TASKS if name == "paper" else [name])]
        self.options = options
        # Indexing the harness's own thousands of tasks is slow, and needless for local ones.
        self.manager = TaskManager(include_path=task_folder, include_defaults=False)
        if not set(self.tasks) <= set(self.manager.all_tasks):
            self.manager = TaskManager(include_path=task_folder)
        for task in sorted(set(self.tasks) - set(self.manager.all_tasks)):
            raise UserError(f"The harness has no task '{task}'. {suggest(task, self.manager.all_tasks)}")

    def score(self, model: HarnessModel, task: str) -> records.Record:
        try:
            found = simple_evaluate(model, tasks=[task], task_manager=self.manager, log_samples=False, **self.options)
        except UserError:
            raise
        except (OSError, ValueError) as error:  # Data that cannot be fetched, or code that may not run.
            raise UserError(f"The harness could not run '{task}': {str(error).splitlines()[0]}") from None
        assert found is not None
        results = {task: found["results"][task]} if task in found["results"] else found["results"]
        settings = {key: self.options[key] for key in ("num_fewshot", "limit")}
        return {name: {"metrics": _metrics(values), **settings} for name, values in results.items()}


def _metrics(values: Any) -> dict[str, float]:
    numbers = {key.removesuffix(",none"): value for key, value in values.items() if "," in key}
    return {
        key: float(value) for key, value in numbers.items() if isinstance(value, int | float) and abs(value) < 1e300
    }
