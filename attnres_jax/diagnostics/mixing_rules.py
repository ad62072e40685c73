"""The rows of the mixing matrix M, for each built-in scheme that has one. mixing.py says what M is.

A rule repeats its scheme's update on coefficients instead of states, with the gates and weights that the real pass
used. Where the real pass has the embedding or an output, the rule has a *unit*: the row that is 1 for that source and
0 for the others.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from attnres_jax.base.arithmetic import ceil_div
from attnres_jax.diagnostics.depth_weights import blocks_read
from attnres_jax.diagnostics.trace import Trace
from attnres_jax.nn.norm import inverse_rms
from attnres_jax.residuals import attnres, denseformer, hyper, single_state
from attnres_jax.residuals.scheme import Scheme

# An axis along which the coefficients do not vary has length 1.
type Row = Float[np.ndarray, "sources #batch #time #width"]
type Units = Float[np.ndarray, "sources sources 1 1 1"]
type Rule = Callable[[Any, Trace, Units], Iterator[Row]]
# For an update h' = keep * h + take * y, it returns keep and take at one sublayer.
type Factors = Callable[[Any, Trace, int], tuple[Any, Any]]


def mixing_rows(scheme: Scheme, trace: Trace) -> Iterator[Row] | None:
    """Returns a row of M for each site, one at a time as they are large.

    A scheme without a rule gets None. MRLA mixes channels, and a user's scheme may do anything.
    """
    rule = _RULES.get(type(scheme))
    if rule is None:
        return None
    units = np.eye(len(trace.sources))[:, :, None, None, None]
    return rule(scheme, trace, units)


def _one_state(factors: Factors, scheme: Scheme, trace: Trace, units: Units) -> Iterator[Row]:
    row = units[0]
    for index in range(scheme.shape.sublayers):
        yield row
        keep, take = factors(scheme, trace, index)
        row = _float64(keep) * row + _float64(take) * units[index + 1]
    yield row


def _prenorm_factors(scheme: single_state.PreNorm, trace: Trace, index: int) -> tuple[Any, Any]:
    return 1, 1


def _layerscale_factors(scheme: single_state.LayerScale, trace: Trace, index: int) -> tuple[Any, Any]:
    return 1, scheme.scales[index]


def _rezero_factors(scheme: single_state.ReZero, trace: Trace, index: int) -> tuple[Any, Any]:
    return 1, scheme.scales[index // 2]


def _highway_factors(scheme: single_state.Highway, trace: Trace, index: int) -> tuple[Any, Any]:
    gate = scheme.gate(index, trace.memos[index])
    return 1 - gate, gate


def _postnorm_factors(scheme: single_state.PostNorm, trace: Trace, index: int) -> tuple[Any, Any]:
    """Given the sum that it acted on, the norm is one factor for each token and channel."""
    summed = scheme.skip_scale * trace.carries[index] + trace.sources[index + 1]
    norm_factor = inverse_rms(summed, scheme.shape.eps) * scheme.norms[index].gain[...]
    return scheme.skip_scale * norm_factor, norm_factor


def _attnres(scheme: attnres.BlockAttnRes, trace: Trace, units: Units) -> Iterator[Row]:
    """Every output so far has the weight of the block that it belongs to."""
    for index, memo in enumerate(trace.memos):
        weights = _by_channel(scheme, _float64(memo))
        weight_of_block = dict(zip(blocks_read(scheme, index), weights, strict=True))
        blocks = [ceil_div(source, scheme.block_size) for source in range(index + 1)]
        # A block outside the window has no weight.
        shares = [weight_of_block.get(block, 0.0) for block in blocks]
        yield _combine(shares, units[: index + 1])


def _by_channel(scheme: attnres.BlockAttnRes, weights: np.ndarray) -> np.ndarray:
    """Gives depth weights an axis of channels, in place of their axis of heads if they have one."""
    heads = scheme.settings.heads
    if heads == 1:
        return weights[..., None]
    return np.repeat(weights, scheme.shape.width // heads, axis=-1)


def _denseformer(scheme: denseformer.DenseFormer, trace: Trace, units: Units) -> Iterator[Row]:
    row = units[0]
    history = []
    for index in range(scheme.shape.sublayers + 1):
        if index > 0:
            row = row + units[index]
        if scheme.seals(index):
            history.append(row)
            if len(history) > 1:
                mix = np.asarray(scheme.mixes[len(history) - 2][...])
                row = np.tensordot(mix, history, axes=1)
        yield row


def _streams(scheme: Scheme, trace: Trace, units: Units) -> Iterator[Row]:
    streams = [units[0]] * scheme.settings.streams
    for index, coefficients in enumerate(trace.memos):
        pre, post, res = (_float64(part)[..., None] for part in coefficients)
        yield _combine(pre, streams)
        output = units[index + 1]
        streams = [_combine(res[i], streams) + post[i] * output for i in range(len(streams))]
    yield functools.reduce(np.add, streams)


def _combine(shares: Sequence[Any] | np.ndarray, rows: Sequence[Row] | Units) -> Row:
    terms = (share * row for share, row in zip(shares, rows, strict=True))
    return functools.reduce(np.add, terms)


def _float64(values: Any) -> np.ndarray:
    return np.asarray(values, np.float64)


# A subclass may change the update, so it does not inherit its parent's rule.
_RULES: dict[type[Scheme], Rule] = {
    single_state.PreNorm: functools.partial(_one_state, _prenorm_factors),
    single_state.LayerScale: functools.partial(_one_state, _layerscale_factors),
    single_state.ReZero: functools.partial(_one_state, _rezero_factors),
    single_state.Highway: functools.partial(_one_state, _highway_factors),
    single_state.PostNorm: functools.partial(_one_state, _postnorm_factors),
    single_state.DeepNorm: functools.partial(_one_state, _postnorm_factors),
    denseformer.DenseFormer: _denseformer,
    attnres.BlockAttnRes: _attnres,
    attnres.FullAttnRes: _attnres,
    hyper.HC: _streams,
    hyper.MHC: _streams,
    hyper.MHCLite: _streams,
}
