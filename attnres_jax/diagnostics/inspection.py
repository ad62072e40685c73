"""All that `attnres inspect` measures on finished runs, and the file in which it stores that."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from attnres_jax.base.arithmetic import ceil_div
from attnres_jax.data import packing
from attnres_jax.diagnostics import collapse, depth_weights, mixing_matrix
from attnres_jax.diagnostics.collapse import CollapseMeasures
from attnres_jax.diagnostics.depth_weights import DepthWeights
from attnres_jax.diagnostics.dropped_sublayers import losses_without_each_sublayer
from attnres_jax.diagnostics.mixing_matrix import MixingSummary
from attnres_jax.diagnostics.trace import Trace, trace_model
from attnres_jax.inference.trained import TrainedRun
from attnres_jax.nn.params import Weights, bind
from attnres_jax.records.files import Record, StoredRecord

# A trace holds every sublayer's activations, so it takes fewer and shorter sequences than the losses.
TRACED_TOKENS = 1024
TRACED_CONTEXT = 256


class CollapseByStage(Record):
    """The measures of rank collapse on each site's input, before and after training."""

    initial: CollapseMeasures
    """With the weights that the run's seed draws."""

    trained: CollapseMeasures
    """With the weights after the last step."""


class RunInspection(Record):
    variant: str

    size: str

    seed: int

    identity: str
    """The hash of everything that decides its result."""

    tokens: int
    """The number of validation tokens behind the losses."""

    loss: float
    """The mean loss of the whole model on those tokens, in nats."""

    loss_without_sublayer: list[float]
    """That loss with each sublayer's output set to zero in turn."""

    depth_weights: DepthWeights | None
    """The mean depth weights. Only a scheme that reports them has them, as AttnRes does."""

    mixing: MixingSummary | None
    """The mixing matrix. A scheme that mixes channels, such as MRLA, has none."""

    collapse: CollapseByStage
    """How alike the tokens are at each site."""


class Inspection(StoredRecord):
    """The result of `attnres inspect`."""

    FILE: ClassVar[str] = "inspection.json"

    runs: list[RunInspection]
    """One entry for each run, in the order in which they were given."""


def inspect_runs(runs: Sequence[TrainedRun], folder: Path, tokens: int) -> Inspection:
    """Measures each run as `inspect_run` does, once it is clear that the result can be stored in `folder`.

    Raises:
        UserError: A run's corpus is gone or has changed, or `folder` holds something else. This is checked first.
    """
    for run in runs:
        run.corpus()
    Inspection.claim(folder)
    return Inspection(runs=[inspect_run(run, tokens) for run in runs])


def inspect_run(run: TrainedRun, tokens: int) -> RunInspection:
    """Measures one run, with about `tokens` tokens of its validation split for the losses."""
    model = run.program.model
    rows = _validation_rows(run, tokens)
    loss, loss_without_sublayer = losses_without_each_sublayer(model, run.weights, rows)

    traced_rows = _rows_to_trace(rows)

    @jax.jit
    def trace(weights: Weights) -> Trace:
        return trace_model(bind(model, weights), jnp.asarray(traced_rows))

    trained = jax.device_get(trace(run.weights))
    initial = jax.device_get(trace(run.program.initial_weights()))
    scheme = bind(model, run.weights).residual
    return RunInspection(
        variant=run.result.variant,
        size=run.result.size,
        seed=run.result.seed,
        identity=run.result.identity,
        tokens=rows[:, 1:].size,
        loss=loss,
        loss_without_sublayer=loss_without_sublayer,
        depth_weights=depth_weights.summarize(scheme, trained.sources),
        mixing=mixing_matrix.summarize(scheme, trained.sources),
        collapse=CollapseByStage(
            initial=collapse.measures(np.stack(initial.inputs)),
            trained=collapse.measures(np.stack(trained.inputs)),
        ),
    )


def _validation_rows(run: TrainedRun, tokens: int) -> Int[np.ndarray, "rows tokens"]:
    """Returns at least one window of the validation split. Several are evenly spaced over it."""
    store = run.corpus()
    context = run.config.data.context
    data = run.config.data.model_copy(update={"eval_tokens": max(tokens, context)})
    starts = packing.evaluation_windows(store, data) * context
    return store.read("validation", starts, context + 1)


def _rows_to_trace(rows: Int[np.ndarray, "rows tokens"]) -> Int[np.ndarray, "fewer_rows time"]:
    """Returns the start of every n-th row's inputs, about `TRACED_TOKENS` in all."""
    inputs = rows[:, :-1]
    starts = inputs[:, :TRACED_CONTEXT]
    stride = ceil_div(starts.size, TRACED_TOKENS)
    return starts[::stride]
