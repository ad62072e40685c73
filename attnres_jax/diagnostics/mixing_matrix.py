"""The mixing matrix M, which puts all schemes in one form, as in Figure 9 of the paper.

Before its norm, site l reads h_l = sum_i M_li v_i, where v_0 is the embedding and the other v_i are the earlier
sublayers' outputs. M depends on the token, and for some schemes on the channel.

No scheme has to describe its M. With the gates of a real pass held fixed, as in held_gates.py, column i is what the
sites read when source i is all ones and the others are zero.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from attnres_jax.diagnostics import held_gates
from attnres_jax.diagnostics.held_gates import Probed
from attnres_jax.diagnostics.trace import replay, trace_depth
from attnres_jax.records.files import Record
from attnres_jax.residuals.scheme import Hidden, Scheme

# The rank is taken at the last so many tokens of the first sequence, in the first channel.
_RANK_TOKENS = 16
# A scheme whose inputs M rebuilds less well than this has no mixing matrix. Rounding gives about 1e-7.
_LARGEST_ERROR = 1e-4


class MixingSummary(Record):
    matrix: list[list[float]]
    """M averaged over tokens and channels, with a row for each site and a column for each source."""

    semiseparable_rank: int
    """The largest semiseparable rank of the sampled tokens' own matrices."""

    reconstruction_error: float
    """How far M times the sources is from a site's real input, relative to that input's largest entry, at the worst
    site. More than rounding would mean that M is wrong."""


class _Response(NamedTuple):
    """What the sites read, before their norms, when probes take the place of the sources."""

    mean: Float[Array, " sites"]
    """Its mean over tokens and channels."""

    sample: Float[Array, "sites tokens"]
    """Its values at the tokens where the rank is taken."""

    error: Float[Array, " sites"]
    """How far it is from the real input, once the probes' signs are undone."""


def summarize(scheme: Scheme, sources: Sequence[Float[Any, "batch time width"]]) -> MixingSummary | None:
    """Computes M from the sources of one pass.

    Returns None for a scheme that has no such matrix, because it mixes channels or adds something to its sources.
    """
    respond = _responder(scheme, sources)

    # Random signs pass through a scheme unchanged only if it keeps the channels apart. So one pass tests all of M.
    signs = np.random.default_rng(0).choice([-1.0, 1.0], sources[0].shape)
    error = float(np.max(respond(None, signs).error))
    if not error <= _LARGEST_ERROR:
        return None

    columns = [respond(source, signs) for source in range(len(sources))]
    mean_matrix = np.stack([column.mean for column in columns], axis=-1)
    # Averaging over tokens would raise the rank, so it is taken token by token.
    matrix_by_token = np.stack([column.sample.T for column in columns], axis=-1)
    rank = max(semiseparable_rank(matrix) for matrix in matrix_by_token)
    return MixingSummary(matrix=mean_matrix.tolist(), semiseparable_rank=rank, reconstruction_error=error)


def semiseparable_rank(matrix: Float[np.ndarray, "sites sources"]) -> int:
    """Returns the largest rank of a block that lies on or below the diagonal.

    It is the number of hidden states that a recurrence would have to carry in order to mix like this.
    """
    blocks = [matrix[corner:, : corner + 1] for corner in range(len(matrix))]
    return max(int(np.linalg.matrix_rank(block, rtol=1e-9)) for block in blocks)


def _responder(scheme: Scheme, sources: Sequence[Any]) -> Callable[[int | None, np.ndarray], _Response]:
    """Returns a function that probes the scheme with ones for the given source, or for None with all signed sources."""

    def site_inputs(sources: list[Hidden]) -> list[Hidden]:
        return trace_depth(scheme, replay(sources), sources[0]).inputs

    reals = [jnp.asarray(source) for source in sources]
    with jax.default_matmul_precision("highest"):
        program = jax.make_jaxpr(site_inputs)(reals)
    every_source = -1

    # As `chosen` is an argument, one compiled program serves all columns.
    @jax.jit
    def compiled(constants: list[Array], reals: list[Hidden], chosen: Array, signs: Array) -> _Response:
        probed = []
        for index, real in enumerate(reals):
            probe = jnp.where(chosen == every_source, signs * real, index == chosen)
            probed.append(Probed(real, probe))
        by_site = [_response(site_input, signs) for site_input in held_gates.run(program.jaxpr, constants, probed)]
        return jax.tree.map(lambda *values: jnp.stack(values), *by_site)

    def respond(source: int | None, signs: np.ndarray) -> _Response:
        # In float32, rounding would count towards the rank.
        with jax.enable_x64(True):
            return jax.device_get(compiled(program.consts, reals, every_source if source is None else source, signs))

    return respond


def _response(site_input: Probed, signs: Float[Array, "batch time width"]) -> _Response:
    """Returns one site's part of a `_Response`."""
    mix = site_input.before_norm
    if mix is None or mix.real.size != signs.size:
        mix = site_input
    real = mix.real.reshape(signs.shape)
    probe = jnp.zeros_like(signs) if mix.probe is None else mix.probe.reshape(signs.shape)
    largest = jnp.maximum(jnp.abs(real).max(), jnp.finfo(real.dtype).tiny)
    return _Response(probe.mean(), probe[0, -_RANK_TOKENS:, 0], jnp.abs(signs * probe - real).max() / largest)
