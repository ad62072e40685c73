"""Evaluating finished runs: their bits per byte, and their scores on tasks of lm-evaluation-harness."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from attnres_jax.base.errors import import_extra
from attnres_jax.base.messages import warn
from attnres_jax.data import packing
from attnres_jax.data.corpus import MissingCorpusError
from attnres_jax.data.tokenizers import Tokenizer, tokenizer_of
from attnres_jax.inference.scoring import Predictor
from attnres_jax.inference.trained import TrainedRun
from attnres_jax.records.files import Record
from attnres_jax.records.scores import Scores
from attnres_jax.training.validation import Validator

if TYPE_CHECKING:
    from attnres_jax.inference.lm_eval_adapter import TaskRunner


class Evaluation(Record):
    """The scores of several runs."""

    runs: dict[str, Scores]
    """All the scores that each run has, also from earlier evaluations, by the run's folder."""


def evaluate(
    runs: Sequence[TrainedRun],
    tasks: Sequence[str] = (),
    *,
    task_folder: str | None = None,
    num_fewshot: int | None = None,
    limit: int | None = None,
    batch: int = 8,
    run_code: bool = False,
) -> Evaluation:
    """Scores each run, and adds the scores to the `scores.json` in its folder.

    Args:
        runs: The finished runs.
        tasks: Names of the harness's tasks, or `paper` for the paper's benchmarks. Without any, only the bits per
            byte are computed, and the harness need not be installed.
        task_folder: A folder of your own tasks.
        num_fewshot: The number of examples in each prompt, or None for each task's own.
        limit: How many of each task's questions to ask, or None for all.
        batch: How many sequences the model takes at a time.
        run_code: Whether tasks may execute what the model writes.

    Returns:
        What the runs' `scores.json` hold afterwards.
    """
    # Every tokenizer and task is checked before the first run is scored, which may take hours.
    tokenizers = [tokenizer_of(run.vocabulary) for run in runs]
    harness = None
    if tasks:
        import_extra("lm_eval", "evaluate")
        from attnres_jax.inference.lm_eval_adapter import TaskRunner

        harness = TaskRunner(tasks, task_folder, num_fewshot, limit, run_code)

    scores_by_folder = {}
    for run, tokenizer in zip(runs, tokenizers, strict=True):
        scores = Scores.read(run.folder) or Scores(bits_per_byte=None, tasks={})
        if not scores.bits_per_byte:
            scores = scores.model_copy(update={"bits_per_byte": bits_per_byte(run, tokenizer)})
        scores.write(run.folder)
        if harness is not None:
            scores = _add_tasks(scores, harness, run, tokenizer, batch)
        scores_by_folder[str(run.folder)] = scores
    return Evaluation(runs=scores_by_folder)


def bits_per_byte(run: TrainedRun, tokenizer: Tokenizer) -> float | None:
    """Returns the run's recorded validation loss, spread over the bytes of text that its targets stand for.

    Unlike the loss per token, this can be compared between tokenizers. Without the corpus it warns and returns None.
    """
    try:
        store = run.corpus()
    except MissingCorpusError as error:
        warn(f"No bits per byte: {error}")
        return None
    loss = run.result.val_loss
    if loss is None:  # An imported model has not been validated.
        loss, _ = Validator(run.program, store).losses(run.weights)
    return packing.bits_per_byte(loss, store, run.config.data, tokenizer)


def _add_tasks(scores: Scores, harness: "TaskRunner", run: TrainedRun, tokenizer: Tokenizer, batch: int) -> Scores:
    """Saves after each task, so that a task that fails loses no other."""
    from attnres_jax.inference.lm_eval_adapter import HarnessModel

    predictor = Predictor(run.program, run.weights, run.vocabulary.size, batch)
    for task in harness.tasks:
        found = harness.score(HarnessModel(predictor, tokenizer), task)
        scores = scores.model_copy(update={"tasks": scores.tasks | found})
        scores.write(run.folder)
    return scores
