"""Opening a run that cannot be used."""

import json
import shutil

import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.inference.trained import TrainedRun
from tests.support.helpers import read_json


def remove_records(run):
    (run / "run.json").unlink()
    (run / "result.json").unlink()


def mark_as_diverged(run):
    result = read_json(run / "result.json") | {"status": "diverged"}
    (run / "result.json").write_text(json.dumps(result))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: (run / "result.json").unlink(), "is unfinished, and has its last checkpoint at step"),
        (lambda run: shutil.rmtree(run / "checkpoints"), "is missing or incomplete"),
        (lambda run: next(run.glob("checkpoints/*/commit_success.txt")).unlink(), "is missing or incomplete"),
        (lambda run: shutil.rmtree(next(run.glob("checkpoints/*/weights"))), "is damaged"),
        (mark_as_diverged, "diverged"),
        (remove_records, "not a run's folder"),
    ],
)
def test_a_missing_or_unfinished_checkpoint_gets_a_clear_message(sample_run, damage, message):
    damage(sample_run)
    with pytest.raises(UserError, match=message):
        _ = TrainedRun.open(sample_run).weights
