"""The mixing matrix M, which puts all schemes in one form, as in Figure 9 of the paper.

Before its norm, site l reads h_l = sum_i M_li v_i, where v_0 is the embedding and the other v_i are the earlier
sublayers' outputs. M depends on the token, and for some schemes on the channel. mixing_rules.py computes its rows.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from attnres_jax.diagnostics.mixing_rules import mixing_rows
from attnres_jax.diagnostics.trace import Trace
from attnres_jax.records.files import Record
from attnres_jax.residuals import single_state
from attnres_jax.residuals.scheme import Scheme

type State = Float[np.ndarray, "batch time width"]

# The rank is taken at the last so many tokens of the first sequence, in the first channel.
_RANK_TOKENS = 16


class MixingSummary(Record):
    """What is reported of a model's mixing matrix."""

    matrix: list[list[float]]
    """M averaged over tokens and channels, with a row for each site and a column for each source."""

    semiseparable_rank: int
    """The largest semiseparable rank of the sampled tokens' own matrices."""

    reconstruction_error: float
    """How far M times the sources is from a site's real input, relative to that input's largest entry, at the worst
    site. More than rounding would mean that M is wrong."""


def summarize(scheme: Scheme, trace: Trace) -> MixingSummary | None:
    """Computes M from one traced pass. Returns None for a scheme that has no such matrix."""
    rows = mixing_rows(scheme, trace)
    if rows is None:
        return None
    sources = np.stack(trace.sources).astype(np.float64)
    mean_rows = []
    sampled_rows = []
    worst_error = 0.0
    for index, row in enumerate(rows):
        real = trace.inputs[index]
        rebuilt = sublayer_input(scheme, index, (row * sources).sum(axis=0))
        error = np.abs(rebuilt - real).max() / np.abs(real).max()
        worst_error = max(worst_error, float(error))
        mean_rows.append(row.mean(axis=(1, 2, 3)).tolist())
        # A view would keep the whole row in memory.
        sampled_rows.append(np.broadcast_to(row, sources.shape)[:, 0, -_RANK_TOKENS:, 0].copy())

    # Averaging over tokens would raise the rank, so it is taken token by token.
    matrix_by_token = np.moveaxis(np.stack(sampled_rows), -1, 0)
    rank = max(semiseparable_rank(matrix) for matrix in matrix_by_token)
    return MixingSummary(matrix=mean_rows, semiseparable_rank=rank, reconstruction_error=worst_error)


def semiseparable_rank(matrix: Float[np.ndarray, "sites sources"]) -> int:
    """Returns the largest rank of a block that lies on or below the diagonal.

    It is the number of hidden states that a recurrence would have to carry in order to mix like this.
    """
    blocks = [matrix[corner:, : corner + 1] for corner in range(len(matrix))]
    return max(int(np.linalg.matrix_rank(block, rtol=1e-9)) for block in blocks)


def sublayer_input(scheme: Any, index: int, mix: State) -> State:
    """Returns what a site's sublayer, or the head, sees of h_l. That is its norm, if the scheme has one there."""
    is_read_out = index == scheme.shape.sublayers
    if isinstance(scheme, single_state.PostNorm):
        return mix
    if isinstance(scheme, single_state.ReZero) and not is_read_out:
        return mix
    norm = scheme.norms[-1] if is_read_out else scheme.norms[index]
    return np.asarray(norm(jnp.asarray(mix.astype(np.float32))))
