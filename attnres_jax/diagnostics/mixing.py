"""The effective mixing matrix M: site l reads h_l = sum_i M_li v_i, of the embedding and earlier outputs.

M depends on the token, and for some schemes on the channel. Each rule below repeats its scheme's update on
coefficients instead of states, with the gates and weights that the real pass used.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Float

from attnres_jax.diagnostics.trace import Trace
from attnres_jax.nn.norm import inverse_rms
from attnres_jax.residuals import attnres, denseformer, hyper, single_state
from attnres_jax.residuals.scheme import Scheme

type Row = Float[np.ndarray, "sources #batch #time #width"]

_RANK_TOKENS = 16


def mixing_rows(scheme: Scheme, trace: Trace) -> Iterator[Row] | None:
    """A row per site. None for a scheme with no rule: MRLA mixes channels, and a user's may do anything."""
    rule = _RULES.get(type(scheme))
    return rule(scheme, trace, np.eye(len(trace.sources))[:, :, None, None, None]) if rule else None


def summarize(scheme: Scheme, trace: Trace) -> dict[str, Any] | None:
    """M averaged over tokens and channels, its semiseparable rank, and how well it rebuilds the real inputs."""
    rows = mixing_rows(scheme, trace)
    if rows is None:
        return None
    sources = np.stack(trace.sources).astype(np.float64)
    means, samples, error = [], [], 0.0
    for index, row in enumerate(rows):
        rebuilt = sublayer_input(scheme, index, (row * sources).sum(axis=0))
        error = max(error, np.abs(rebuilt - trace.inputs[index]).max() / np.abs(trace.inputs[index]).max())
        means.append(row.mean(axis=(1, 2, 3)).tolist())
        samples.append(np.broadcast_to(row, sources.shape)[:, 0, -_RANK_TOKENS:, 0].copy())
    # Averaging over tokens would raise the rank, so it is taken token by token.
    rank = max(map(semiseparable_rank, np.stack(samples).transpose(2, 0, 1)))
    return {"matrix": means, "semiseparable_rank": rank, "reconstruction_error": float(error)}


def semiseparable_rank(matrix: Float[np.ndarray, "sites sources"]) -> int:
    """The largest rank of a block on or below the diagonal."""
    return max(int(np.linalg.matrix_rank(matrix[k:, : k + 1], rtol=1e-9)) for k in range(len(matrix)))


def sublayer_input(scheme: Any, index: int, mix: np.ndarray) -> np.ndarray:
    is_last = index == scheme.shape.sublayers
    if isinstance(scheme, single_state.PostNorm) or (isinstance(scheme, single_state.ReZero) and not is_last):
        return mix
    return np.asarray(scheme.norms[-1 if is_last else index](mix.astype(np.float32)))


def depth_weights(scheme: attnres.BlockAttnRes, trace: Trace) -> list[list[float]]:
    """Mean weights by site and source. Source 0 is the embedding, and source n the n-th block."""
    table = np.zeros((len(trace.memos), -(-scheme.shape.sublayers // scheme.block_size) + 1))
    for index, weights in enumerate(trace.memos):
        table[index, _blocks_read(scheme, index)] = np.asarray(weights).reshape(len(weights), -1).mean(axis=1)
    return table.tolist()


def _add(rows: Iterable[Row]) -> Row:
    return functools.reduce(np.add, rows)


def _blocks_read(scheme: attnres.BlockAttnRes, index: int) -> list[int]:
    sealed = index // scheme.block_size + 1
    return [*scheme.reads(index, sealed), *([] if scheme.seals(index) else [sealed])]


def _attnres(scheme: attnres.BlockAttnRes, trace: Trace, unit: Any) -> Iterator[Row]:
    for index, memo in enumerate(trace.memos):
        weights, heads = np.asarray(memo, np.float64), scheme.settings.heads
        weights = weights[..., None] if heads == 1 else np.repeat(weights, scheme.shape.width // heads, axis=-1)
        by_block = collections.defaultdict(float, zip(_blocks_read(scheme, index), weights, strict=True))
        yield _add(unit[source] * by_block[-(-source // scheme.block_size)] for source in range(index + 1))


def _one_state(factors: Callable[[Any, Trace, int], tuple[Any, Any]]) -> Callable[..., Iterator[Row]]:
    """For h' = keep * h + take * y, with `factors` giving keep and take."""

    def rule(scheme: Scheme, trace: Trace, unit: Any) -> Iterator[Row]:
        row = unit[0]
        for index in range(scheme.shape.sublayers):
            yield row
            keep, take = (np.asarray(factor, np.float64) for factor in factors(scheme, trace, index))
            row = keep * row + take * unit[index + 1]
        yield row

    return rule


def _highway(scheme: single_state.Highway, trace: Trace, index: int) -> tuple[Any, Any]:
    gate = scheme.gate(index, trace.memos[index])
    return 1 - gate, gate


def _post_norm(scheme: single_state.PostNorm, trace: Trace, index: int) -> tuple[Any, Any]:
    summed = scheme.skip_scale * trace.carries[index] + trace.sources[index + 1]
    scale = inverse_rms(summed, scheme.shape.eps) * scheme.norms[index].gain[...]
    return scheme.skip_scale * scale, scale


def _denseformer(scheme: denseformer.DenseFormer, trace: Trace, unit: Any) -> Iterator[Row]:
    row, states = unit[0], []
    for index in range(scheme.shape.sublayers + 1):
        if scheme.seals(index):
            states.append(row)
            row = np.tensordot(np.asarray(scheme.mixes[len(states) - 2][...]), states, 1) if index else row
        yield row
        row = row + unit[min(index + 1, len(unit) - 1)]


def _streams(scheme: Scheme, trace: Trace, unit: Any) -> Iterator[Row]:
    streams = [unit[0]] * scheme.settings.streams
    for index, memo in enumerate(trace.memos):
        pre, post, res = (np.asarray(part, np.float64)[..., None] for part in memo)
        yield _add(share * stream for share, stream in zip(pre, streams, strict=True))
        mixed = (_add(share * stream for share, stream in zip(row, streams, strict=True)) for row in res)
        streams = [stream + share * unit[index + 1] for stream, share in zip(mixed, post, strict=True)]
    yield _add(streams)


_RULES: dict[type[Scheme], Callable[..., Iterator[Row]]] = {
    single_state.PreNorm: _one_state(lambda scheme, trace, index: (1, 1)),
    single_state.LayerScale: _one_state(lambda scheme, trace, index: (1, scheme.scales[index])),
    single_state.ReZero: _one_state(lambda scheme, trace, index: (1, scheme.scales[index // 2])),
    single_state.Highway: _one_state(_highway),
    denseformer.DenseFormer: _denseformer,
    **dict.fromkeys((single_state.PostNorm, single_state.DeepNorm), _one_state(_post_norm)),
    **dict.fromkeys((attnres.BlockAttnRes, attnres.FullAttnRes), _attnres),
    **dict.fromkeys((hyper.HC, hyper.MHC, hyper.MHCLite), _streams),
}
