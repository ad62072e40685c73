"""A run that fell back to the uniform loss has collapsed, also if it was stored as finished."""

import math

import pytest

from attnres_jax.records.finished import FinishedRun
from attnres_jax.records.metrics import METRICS, MetricsLine, append_metrics
from attnres_jax.records.run import Result
from attnres_jax.records.status import Status
from attnres_jax.records.study import read_outcome


@pytest.mark.parametrize(
    ("curve", "val_loss", "status"),
    [
        ([1.0, 0.5, 0.4, 1.0], 1.0, Status.COLLAPSED),
        ([1.0, 0.5, 0.4, 0.98], 1.05, Status.COLLAPSED),
        ([1.0, 0.5, 0.9, 0.45], 0.45, Status.FINISHED),
        ([1.02, 0.97, 0.99], 1.0, Status.FINISHED),
        ([1.0, 0.4, 0.01], 1.05, Status.FINISHED),
        ([], 1.0, Status.FINISHED),
    ],
    ids=["collapsed", "above uniform", "recovered", "a few steps", "overfitted", "no curve"],
)
def test_a_stored_run_is_judged_by_its_curve_and_not_rewritten(sample_run, curve, val_loss, status):
    """The losses are shares of the uniform loss."""
    stored = Result.read(sample_run)
    uniform = math.log(stored.vocabulary.size)
    stored.model_copy(update={"val_loss": val_loss * uniform}).write(sample_run)
    (sample_run / METRICS).unlink()
    append_metrics(sample_run, [MetricsLine(step=at, tokens=at, loss=one * uniform) for at, one in enumerate(curve, 1)])
    before = (sample_run / Result.FILE).read_bytes()

    outcome = read_outcome(sample_run)
    assert (outcome.status, outcome.is_done) == (status, True)
    assert (sample_run / Result.FILE).read_bytes() == before
    FinishedRun.open(sample_run).check_weights()
