"""All that `attnres inspect` measures on one run."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from attnres_jax import records
from attnres_jax.data import packing
from attnres_jax.diagnostics import collapse, mixing
from attnres_jax.diagnostics.trace import Trace, trace_depth
from attnres_jax.inference.trained import TrainedRun
from attnres_jax.model.decoder import Decoder
from attnres_jax.nn.params import Weights, bind
from attnres_jax.nn.stats import Stats
from attnres_jax.residuals.attnres import BlockAttnRes
from attnres_jax.residuals.evaluation import run_depth
from attnres_jax.residuals.scheme import Hidden

# The traces hold every sublayer's activations, so they take fewer and shorter sequences than the losses.
TRACED_TOKENS = 1024
TRACED_CONTEXT = 256
ROWS_PER_PASS = 8


def inspect_run(run: TrainedRun, tokens: int) -> records.Record:
    """Measured on about `tokens` tokens of the run's validation split."""
    store, model, context = run.corpus(), run.program.model, run.config.data.context
    data = run.config.data.model_copy(update={"eval_tokens": max(tokens, context)})
    rows = store.read("validation", packing.evaluation_windows(store, data) * context, context + 1)
    traced = rows[:, :-1][:, :TRACED_CONTEXT]
    traced = traced[:: -(-traced.size // TRACED_TOKENS)]
    tracer = jax.jit(lambda weights: trace_model(bind(model, weights), jnp.asarray(traced)))
    trained, initial = (jax.device_get(tracer(weights)) for weights in (run.weights, run.program.initial_weights()))
    scheme = bind(model, run.weights).residual
    loss, *dropped = losses_without_each_sublayer(model, run.weights, rows)
    return {
        **{key: getattr(run.result, key) for key in ("variant", "size", "seed", "identity")},
        "tokens": rows[:, 1:].size,
        "loss": loss,
        "loss_without_sublayer": dropped,
        "depth_weights": _depth_weights(scheme, trained) if isinstance(scheme, BlockAttnRes) else None,
        "mixing": mixing.summarize(scheme, trained),
        "collapse": {
            "initial": collapse.measures(np.stack(initial.inputs)),
            "trained": collapse.measures(np.stack(trained.inputs)),
        },
    }


def trace_model(model: Decoder, tokens: Int[Array, "batch time"]) -> Trace:
    return trace_depth(model.residual, model.branch, model.embed(tokens))


def losses_without_each_sublayer(
    model: Decoder, weights: Weights, rows: Int[np.ndarray, "batch time+1"]
) -> list[float]:
    """The plain loss, then the loss with each sublayer's output set to zero in turn."""

    @jax.jit
    def total(weights: Weights, batch: Int[Array, "batch time+1"], dropped: Int[Array, ""]) -> Float[Array, ""]:
        bound = bind(model, weights)

        def branch(index: int, x: Hidden) -> tuple[Hidden, Stats]:
            return bound.branch(index, x)[0] * (index != dropped), {}

        hidden, _ = run_depth(bound.residual, branch, bound.embed(batch[:, :-1]))
        return bound.head.cross_entropy(hidden, batch[:, 1:]).sum()

    batches = np.split(rows, range(ROWS_PER_PASS, len(rows), ROWS_PER_PASS))
    return [
        sum(float(total(weights, batch, dropped)) for batch in batches) / rows[:, 1:].size
        for dropped in range(-1, len(model.sublayers))
    ]


def _depth_weights(scheme: BlockAttnRes, trace: Trace) -> records.Record:
    """`locality` is the weight on the latest source; both means leave out site 0, which has one source."""
    table = mixing.depth_weights(scheme, trace)
    return {
        "pre_attention": table[0:-1:2],
        "pre_mlp": table[1:-1:2],
        "read_out": table[-1],
        "locality": float(np.mean([weights[-1].mean() for weights in trace.memos[1:]])),
        "embedding_share": float(np.mean([weights[0].mean() for weights in trace.memos[1:]])),
    }
