"""`attnres evaluate`."""

import math
from collections.abc import Sequence
from typing import Any

from attnres_jax import records
from attnres_jax.base.errors import import_extra
from attnres_jax.data import packing
from attnres_jax.data.corpus import MissingCorpusError
from attnres_jax.data.tokenizers import Tokenizer, tokenizer_of
from attnres_jax.inference.scoring import Predictor
from attnres_jax.inference.trained import TrainedRun
from attnres_jax.parallel import runtime
from sweeps.cli.output import print_json, print_table, warn


def evaluate(
    folders: Sequence[str], tasks: Sequence[str], task_folder: str | None, batch: int, as_json: bool, **options: Any
) -> int:
    runs = [TrainedRun.open(records.locate(folder)) for folder in folders]
    tokenizers = [tokenizer_of(run.vocabulary) for run in runs]
    runtime.configure()
    if tasks:
        import_extra("lm_eval", "evaluate")
        from attnres_jax.inference.harness import Harness, HarnessModel

        harness = Harness(tasks, task_folder, **options)
    found = {}
    for run, tokenizer in zip(runs, tokenizers, strict=True):
        path = run.folder / records.SCORES
        scores = found[str(run.folder)] = records.read(path) or {"bits_per_byte": None, "tasks": {}}
        scores["bits_per_byte"] = scores["bits_per_byte"] or _bits_per_byte(run, tokenizer)
        records.write(path, scores)
        if tasks:
            predictor = Predictor(run.program, run.weights, run.vocabulary.size, batch)
            for task in harness.tasks:  # Saved one by one, so that a task that fails loses no other.
                scores["tasks"] |= harness.score(HarnessModel(predictor, tokenizer), task)
                records.write(path, scores)
    if as_json:
        print_json({"runs": found})
        return 0
    for run, scores in zip(runs, found.values(), strict=True):
        rows = [[name, f"{value:.4f}"] for name, value in records.flat_scores(scores).items()]
        print_table(run.config.name, ["score", "value"], rows)
    return 0


def _bits_per_byte(run: TrainedRun, tokenizer: Tokenizer) -> float | None:
    """The recorded validation loss, spread over the bytes of text that its tokens stand for."""
    try:
        store, data = run.corpus(), run.config.data
    except MissingCorpusError as error:
        warn(f"No bits per byte: {error}")
        return None
    targets = store.read("validation", packing.evaluation_windows(store, data) * data.context + 1, data.context)
    return (
        run.result.val_loss * targets.size / sum(tokenizer.count_bytes(row.tolist()) for row in targets) / math.log(2)
    )
