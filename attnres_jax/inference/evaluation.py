"""Evaluating finished runs: on their own validation set, on further corpora, and on tasks of lm-evaluation-harness.

Each score is saved as soon as it is known, and none is taken twice. So an evaluation resumes when it is repeated.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from attnres_jax.base.errors import UserError, import_extra
from attnres_jax.base.messages import note, warn
from attnres_jax.base.settings import validate
from attnres_jax.config import DataConfig
from attnres_jax.data import packing
from attnres_jax.data.corpus import MissingCorpusError
from attnres_jax.data.tokenizers import tokenizer_of
from attnres_jax.inference.scoring import Predictor
from attnres_jax.inference.trained import TrainedRun
from attnres_jax.parallel import hosts
from attnres_jax.records.files import Record
from attnres_jax.records.run import Result
from attnres_jax.records.scores import Scores
from attnres_jax.training.eval_sets import EvalSet, open_eval_sets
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
    corpora: Mapping[str, str] | None = None,
    task_folder: str | None = None,
    num_fewshot: int | None = None,
    limit: int | None = None,
    batch: int = 8,
    run_code: bool = False,
) -> Evaluation:
    """Gives each run the scores that the `scores.json` in its folder lacks.

    Args:
        runs: The finished runs.
        tasks: Names of the harness's tasks, or `paper` for the paper's benchmarks. Without any, the harness need not
            be installed.
        corpora: Further validation sets by name, as `data.eval_corpora` takes them.
        task_folder: A folder of your own tasks.
        num_fewshot: The number of examples in each prompt, or None for each task's own.
        limit: How many of each task's questions to ask, or None for all.
        batch: How many of a task's sequences the model takes at a time.
        run_code: Whether tasks may execute what the model writes.

    Returns:
        What the runs' `scores.json` hold afterwards.
    """
    # Every corpus, tokenizer and task is checked before the first run is scored, which may take hours.
    eval_sets = [sets_of(run, corpora or {}) for run in runs]
    harness = None
    if tasks:
        import_extra("lm_eval", "evaluate")
        from attnres_jax.inference.lm_eval_adapter import TaskRunner

        for run in runs:
            tokenizer_of(run.vocabulary)
        harness = TaskRunner(tasks, task_folder, num_fewshot, limit, run_code)
        harness.read_questions()

    for number, (run, its_sets) in enumerate(zip(runs, eval_sets, strict=True), start=1):
        if len(runs) > 1:
            note(f"[run {number}/{len(runs)}] {run.config.name}")
        run = dataclasses.replace(run)  # The copy's weights are freed before the next run's are loaded.
        _score_own_corpus(run)
        score_corpora(run, its_sets)
        if harness is not None:
            _score_tasks(run, harness, batch)
    return Evaluation(runs={str(run.folder): Scores.of(run.folder) for run in runs})


def sets_of(run: TrainedRun, corpora: Mapping[str, str]) -> dict[str, EvalSet]:
    """Opens further validation sets for a run, and refuses one that it was trained on."""
    if not corpora:
        return {}
    data = validate(DataConfig, run.config.data.model_dump() | {"eval_corpora": dict(corpora)}, prefix=("data",))
    return open_eval_sets(data, run.corpus(), was_trained=not run.is_imported)


def lacking_sets(result: Result, scores: Scores, eval_sets: Mapping[str, EvalSet]) -> list[str]:
    """Names the sets on whose present text a run has no score."""
    scored = {name: score.fingerprint for name, score in scores.all_corpora(result).items()}
    return [name for name, eval_set in eval_sets.items() if scored.get(name) != eval_set.fingerprint]


def score_corpora(run: TrainedRun, eval_sets: Mapping[str, EvalSet]) -> None:
    """Scores a run on those of the sets that it lacks, just as the end of its training would have.

    In a group, every host must call it.
    """
    for name in hosts.from_leader(lambda: lacking_sets(run.result, Scores.of(run.folder), eval_sets)):
        program, weights = run.as_trained
        loss, _ = Validator(program, eval_sets[name].store).losses(weights)
        if not math.isfinite(loss):
            raise UserError(f"The loss of {run.folder} on {name} is not finite.")
        if hosts.is_leader():
            Scores.add(run.folder, corpora={name: eval_sets[name].score(loss)})


def _score_own_corpus(run: TrainedRun) -> None:
    """Adds the validation loss by position, and in bits per byte, which can be compared between tokenizers."""
    if Scores.of(run.folder).loss_by_position:
        return
    try:
        store = run.corpus()
    except MissingCorpusError as error:
        warn(f"No bits per byte, and no loss by position: {error}")
        return
    program, weights = run.as_trained
    by_position = Validator(program, store).loss_by_position(weights)
    found: dict[str, Any] = {"loss_by_position": _in_doubling_parts(by_position)}
    if run.vocabulary.separator is not None:
        loss = run.result.val_loss or float(by_position.mean())  # An imported model has not been validated.
        found["bits_per_byte"] = packing.bits_per_byte(loss, store, run.config.data, tokenizer_of(run.vocabulary))
    Scores.add(run.folder, **found)


def _in_doubling_parts(losses: Float[np.ndarray, " context"]) -> dict[int, float]:
    """Returns the mean loss at position 1, at 2, from 3 to 4, from 5 to 8 and so on, by the last of each."""
    ends = [2**power for power in range((len(losses) - 1).bit_length())]
    return {end: float(part.mean()) for end, part in zip([*ends, len(losses)], np.split(losses, ends), strict=True)}


def _score_tasks(run: TrainedRun, harness: "TaskRunner", batch: int) -> None:
    from attnres_jax.inference.lm_eval_adapter import HarnessModel

    lacking = harness.lacking(Scores.of(run.folder).tasks)
    if not lacking:
        return
    model = HarnessModel(Predictor(run.program, run.weights, run.vocabulary.size, batch), tokenizer_of(run.vocabulary))
    for task in lacking:
        Scores.add(run.folder, tasks=harness.score(model, task))
