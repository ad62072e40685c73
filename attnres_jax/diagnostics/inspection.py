"""All that `attnres inspect` measures on finished runs, and the file in which it stores that."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from attnres_jax.base.arithmetic import ceil_div
from attnres_jax.data import packing
from attnres_jax.data.mixture import parts_of
from attnres_jax.diagnostics import collapse, mixing_matrix
from attnres_jax.diagnostics.collapse import CollapseMeasures
from attnres_jax.diagnostics.mixing_matrix import MixingSummary
from attnres_jax.diagnostics.trace import Trace, inputs_without_skips, replay, trace_model
from attnres_jax.inference.trained import TrainedRun
from attnres_jax.model.decoder import Decoder
from attnres_jax.nn.params import Weights, bind
from attnres_jax.nn.stats import Stats
from attnres_jax.records.files import Record, StoredRecord
from attnres_jax.residuals.dispatch import run_depth
from attnres_jax.residuals.scheme import Hidden, Scheme, SourceWeights, SublayerInput
from attnres_jax.residuals.stack import DepthLoop, Site, site_weights

ROWS_PER_PASS = 8
_NO_SUBLAYER = -1


# A trace holds every sublayer's activations, so it takes fewer and shorter sequences than the losses.
TRACED_TOKENS = 1024
TRACED_CONTEXT = 256


def losses_without_each_sublayer(
    model: Decoder, weights: Weights, rows: Int[np.ndarray, "rows tokens"]
) -> tuple[float, list[float]]:
    """Measures the mean loss per token on `rows`, each of which holds one token more than it predicts.

    Returns:
        The loss of the whole model, and the loss with each sublayer's output set to zero in turn.
    """

    # As `dropped` is an argument, one compiled program serves all sublayers.
    @jax.jit
    def summed_loss(weights: Weights, batch: Int[Array, "batch tokens"], dropped: Int[Array, ""]) -> Float[Array, ""]:
        bound = bind(model, weights)
        run_sublayer = bound.branch_for(batch[:, :-1])

        def branch(index: int, x: SublayerInput) -> tuple[Hidden, Stats]:
            output, _ = run_sublayer(index, x)
            is_kept = index != dropped
            return output * is_kept, {}

        hidden, _ = run_depth(bound.residual, branch, bound.embed(batch[:, :-1]))
        return bound.output.cross_entropy(hidden, batch[:, 1:]).sum()

    batches = [rows[start : start + ROWS_PER_PASS] for start in range(0, len(rows), ROWS_PER_PASS)]

    def loss_without(dropped: int) -> float:
        total = sum(float(summed_loss(weights, batch, dropped)) for batch in batches)
        return total / rows[:, 1:].size

    return loss_without(_NO_SUBLAYER), [loss_without(index) for index in range(len(model.sublayers))]


class DepthWeights(Record):
    """Mean weights. In each row, entry 0 is the embedding's and entry n that of the n-th block, finished or not."""

    pre_attention: list[list[float]]
    """A row for each transformer block's attention."""

    pre_mlp: list[list[float]]
    """A row for each transformer block's MLP."""

    read_out: list[float]
    """The row of the read-out. It is empty if the scheme reports no weights there."""

    locality: float
    """The weight of the latest source, averaged over all sites but the first, which has only one source."""

    embedding_share: float
    """The weight of the embedding, averaged over the same sites."""


def mean_depth_weights(scheme: Scheme, sources: Sequence[Float[Any, "batch time width"]]) -> DepthWeights | None:
    """Averages the depth weights of the pass that had these sources. Returns None if the scheme reports none."""

    @jax.jit
    def reported(sources: list[Hidden]) -> list[SourceWeights] | None:
        return site_weights(scheme, replay(sources), sources[0])

    sites = jax.device_get(reported(list(sources)))
    if sites is None:
        return None
    rows = _mean_weights(sites)
    sublayers = scheme.shape.sublayers
    return DepthWeights(
        pre_attention=rows[0:sublayers:2].tolist(),
        pre_mlp=rows[1:sublayers:2].tolist(),
        read_out=rows[sublayers:].ravel().tolist(),
        locality=float(np.mean([site.weights[-1].mean() for site in sites[1:]])),
        embedding_share=float(rows[1:, 0].mean()),
    )


def _mean_weights(sites: Sequence[SourceWeights]) -> Float[np.ndarray, "sites positions"]:
    """Returns a row for each site, averaged over tokens and heads. A source that the site does not read has 0."""
    latest = max(max(site.positions) for site in sites)
    table = np.zeros((len(sites), latest + 1))
    for row, site in zip(table, sites, strict=True):
        by_source = np.asarray(site.weights).reshape(len(site.positions), -1)
        row[np.asarray(site.positions)] = by_source.mean(axis=1)
    return table


def hidden_rms(scheme: Scheme, sources: Sequence[Float[Any, "batch time width"]]) -> Float[Any, "sublayers tokens"]:
    """Returns the RMS of each token's hidden state after each sublayer, in the pass that had these sources."""

    def observe(index: int, site: Site) -> Stats:
        states = list(scheme.report_state(site.after)) or [site.output]
        mean_square = sum(jnp.mean(state**2, axis=-1) for state in states) / len(states)
        return {"rms": jnp.sqrt(mean_square).ravel()}

    @jax.jit
    def measure(sources: list[Hidden]) -> Float[Array, "sublayers tokens"]:
        loop = DepthLoop(scheme, replay(sources), remat=False, observe=observe)
        _, stats = loop.run(range(scheme.shape.sublayers), loop.start(sources[0]))
        return jnp.stack([of_sublayer["rms"] for of_sublayer in stats])

    return jax.device_get(measure(list(sources)))


class CollapseByStage(Record):
    """The measures of rank collapse on each site's input, before and after training."""

    initial: CollapseMeasures
    """With the weights that the run's seed draws."""

    trained: CollapseMeasures
    """With the weights after the last step."""

    without_skips: CollapseMeasures | None = None
    """With those weights, when each sublayer reads only the output before it. Only PreNorm has this."""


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

    hidden_rms: list[float] | None = None
    """The root mean square of the hidden state after each sublayer. A stored inspection may lack it."""

    median_hidden_rms: list[float] | None = None
    """That of the median token. In a model that has trained for long, a few huge ones dominate the mean."""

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

    @jax.jit
    def trace_without_skips(weights: Weights) -> list[Hidden] | None:
        return inputs_without_skips(bind(model, weights), jnp.asarray(traced_rows))

    without_skips = jax.device_get(trace_without_skips(run.weights))
    trained = jax.device_get(trace(run.weights))
    initial = jax.device_get(trace(run.program.initial_weights()))
    scheme = bind(model, run.weights).residual
    by_token = hidden_rms(scheme, trained.sources)
    return RunInspection(
        variant=run.result.variant,
        size=run.result.size,
        seed=run.result.seed,
        identity=run.result.identity,
        tokens=rows[:, 1:].size,
        loss=loss,
        loss_without_sublayer=loss_without_sublayer,
        hidden_rms=np.sqrt(np.mean(by_token**2, axis=1)).tolist(),
        median_hidden_rms=np.median(by_token, axis=1).tolist(),
        depth_weights=mean_depth_weights(scheme, trained.sources),
        mixing=mixing_matrix.summarize(scheme, trained.sources),
        collapse=CollapseByStage(
            initial=collapse.measures(np.stack(initial.inputs)),
            trained=collapse.measures(np.stack(trained.inputs)),
            without_skips=None if without_skips is None else collapse.measures(np.stack(without_skips)),
        ),
    )


def _validation_rows(run: TrainedRun, tokens: int) -> Int[np.ndarray, "rows tokens"]:
    """Returns at least one window of the validation split. Several are evenly spaced over it."""
    context = run.config.data.context
    rows = []
    for part in parts_of(run.corpus()):
        data = run.config.data.model_copy(update={"eval_tokens": max(round(part.share * tokens), context)})
        starts = packing.evaluation_windows(part.store, data) * context
        rows.append(part.store.read("validation", starts, context + 1))
    return np.concatenate(rows)


def _rows_to_trace(rows: Int[np.ndarray, "rows tokens"]) -> Int[np.ndarray, "fewer_rows time"]:
    """Returns the start of every n-th row's inputs, about `TRACED_TOKENS` in all."""
    inputs = rows[:, :-1]
    starts = inputs[:, :TRACED_CONTEXT]
    stride = ceil_div(starts.size, TRACED_TOKENS)
    return starts[::stride]
