"""The gated delta rule, which is the recurrence inside Kimi Delta Attention.

Each head has a state S, a matrix that maps keys to values. Token t has a query q, a key k, a value v, a strength beta,
and a log decay g <= 0 for each key channel. It does this:

    S = diag(exp g) S           forget a little
    w = beta (v - k S)          see how wrong the state is about this key
    S = S + k^T w               write the correction
    output = q S

Token by token this would leave an accelerator idle, so the sequence is cut into chunks. Let S be the state before a
chunk, and G the running sum of g inside it. What token t writes depends on what the tokens j before it wrote:

    w_t = beta_t (v_t - (k_t exp G_t) S - sum_j A_tj w_j),    where A_tj = sum_c k_tc k_jc exp(G_tc - G_jc)

That is a triangular system, and its solution is linear in S. So it is solved for all chunks at once, and a short
scan over the chunks then carries S along.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from attnres_jax.base.arithmetic import round_up
from attnres_jax.nn.norm import true_to

# Up to this many tokens, `_decayed_products` works out the decay for each pair of tokens and each channel.
_DIRECT_SIZE = 8

type PerKeyChannel = Float[Array, "batch time heads key_size"]
type PerValueChannel = Float[Array, "batch time heads value_size"]
type Strengths = Float[Array, "batch time heads"]
type State = Float[Array, "batch heads key_size value_size"]


class _Chunk(NamedTuple):
    """All that can be known about a chunk without the state S before it. Leading axes are chunks, batch and heads."""

    written_from_empty: Float[Array, "... chunk value_size"]
    """What each token would write if S were zero."""

    reads_of_state: Float[Array, "... chunk key_size"]
    """Multiplied by S, this is how much less each token writes."""

    query_from_start: Float[Array, "... chunk key_size"]
    """The queries, times the decay from the chunk's start up to them."""

    query_key: Float[Array, "... chunk chunk"]
    """How much each token's output takes from what each token up to it wrote."""

    key_to_end: Float[Array, "... chunk key_size"]
    """The keys, times the decay from them to the chunk's end."""

    whole_decay: Float[Array, "... 1 key_size"]
    """The share of S that survives the chunk."""


def delta_rule(
    query: PerKeyChannel,
    key: PerKeyChannel,
    value: PerValueChannel,
    log_decay: PerKeyChannel,
    beta: Strengths,
    chunk: int,
    state: State | None = None,
) -> tuple[PerValueChannel, State]:
    """Runs the recurrence over a sequence. All arrays must be float32 or wider.

    Args:
        query: q in the formulas above.
        key: k.
        value: v.
        log_decay: g, which must not be positive.
        beta: How strongly each token writes.
        chunk: The tokens in a chunk. It is any power of two, and need not divide the length.
        state: The state before the first token, by default zero.

    Returns:
        The output of each token, and the state after the last.
    """
    batch, time, heads, value_size = value.shape
    if state is None:
        # Unlike `zeros`, `zeros_like` varies over the pipeline's devices as the values do, which the scan requires.
        state = jnp.zeros_like(value, shape=(batch, heads, key.shape[-1], value_size))
    if time == 1:
        return _one_token(query, key, value, log_decay, beta, state)

    # Rounding errors would build up in the state, so this holds in a bfloat16 model too.
    with true_to(state.dtype):
        chunks = _solve_chunks(query, key, value, log_decay, beta, chunk)
        state, output = jax.lax.scan(_one_chunk, state, chunks)
    return _join_chunks(output)[:, :time], state


def _one_token(
    query: PerKeyChannel,
    key: PerKeyChannel,
    value: PerValueChannel,
    log_decay: PerKeyChannel,
    beta: Strengths,
    state: State,
) -> tuple[PerValueChannel, State]:
    """Takes one step of the plain recurrence, as generation does."""
    # These three become columns, which line up with the rows of the state.
    q = query[:, 0, :, :, None]
    k = key[:, 0, :, :, None]
    g = log_decay[:, 0, :, :, None]

    state = state * jnp.exp(g)
    strength = beta[:, 0, :, None]
    error = value[:, 0] - jnp.sum(k * state, axis=-2)
    written = strength * error
    state = state + k * written[:, :, None]
    output = jnp.sum(q * state, axis=-2)
    return output[:, None], state


def _solve_chunks(
    query: PerKeyChannel,
    key: PerKeyChannel,
    value: PerValueChannel,
    log_decay: PerKeyChannel,
    beta: Strengths,
    chunk: int,
) -> _Chunk:
    """Does the work inside the chunks, for all of them at once."""
    beta_column = beta[..., None]
    q = _cut_into_chunks(query, chunk)
    k = _cut_into_chunks(key, chunk)
    v = _cut_into_chunks(value, chunk)
    g = _cut_into_chunks(log_decay, chunk)
    strength = _cut_into_chunks(beta_column, chunk)

    g_so_far = jnp.cumsum(g, axis=-2)
    key_key, query_key = _decayed_products(jnp.stack([k, q]), k, g_so_far)

    # One solve serves both terms of the right-hand side: the values, and the keys that multiply the state.
    key_from_start = k * jnp.exp(g_so_far)
    right_side = strength * jnp.concatenate([v, key_from_start], axis=-1)
    below_diagonal = jnp.tril(strength * key_key, -1)
    solution = jax.scipy.linalg.solve_triangular(below_diagonal, right_side, lower=True, unit_diagonal=True)
    written_from_empty, reads_of_state = jnp.split(solution, [v.shape[-1]], axis=-1)

    g_whole = g_so_far[..., -1:, :]
    return _Chunk(
        written_from_empty=written_from_empty,
        reads_of_state=reads_of_state,
        query_from_start=q * jnp.exp(g_so_far),
        query_key=query_key,
        key_to_end=k * jnp.exp(g_whole - g_so_far),
        whole_decay=jnp.exp(g_whole),
    )


def _one_chunk(state: State, chunk: _Chunk) -> tuple[State, Float[Array, "batch heads chunk value_size"]]:
    """Returns the state after a chunk and the chunk's outputs, given the state before it."""
    written = chunk.written_from_empty - chunk.reads_of_state @ state
    next_state = chunk.whole_decay.mT * state + chunk.key_to_end.mT @ written
    output = chunk.query_from_start @ state + chunk.query_key @ written
    return next_state, output


def _cut_into_chunks(
    x: Float[Array, "batch time heads size"], chunk: int
) -> Float[Array, "chunks batch heads chunk size"]:
    batch, time, heads, size = x.shape
    # A padded position has no key and no decay, so it leaves the state as it is.
    padding = round_up(time, chunk) - time
    padded = jnp.pad(x, ((0, 0), (0, padding), (0, 0), (0, 0)))
    return padded.reshape(batch, -1, chunk, heads, size).transpose(1, 0, 3, 2, 4)


def _join_chunks(x: Float[Array, "chunks batch heads chunk size"]) -> Float[Array, "batch padded_time heads size"]:
    _, batch, heads, _, size = x.shape
    return x.transpose(1, 0, 3, 2, 4).reshape(batch, -1, heads, size)


def _decayed_products(
    rows: Float[Array, "kinds *batch tokens size"],
    keys: Float[Array, "*batch tokens size"],
    g_so_far: Float[Array, "*batch tokens size"],
) -> Float[Array, "kinds *batch tokens tokens"]:
    """Returns the matrix of sum_c rows_ic keys_jc exp(G_ic - G_jc) for j <= i, and 0 above the diagonal.

    Writing the decay as exp(G_i) exp(-G_j) would make this one matmul, but exp(-G_j) overflows. Where i and j lie in
    different halves, the exponent can be split at the middle into two that are both at most 0, and a matmul is safe.
    Each half on its own is then the same problem again.
    """
    tokens = g_so_far.shape[-2]
    if tokens <= _DIRECT_SIZE:
        return _decayed_products_directly(rows, keys, g_so_far)

    half = tokens // 2
    g_at_middle = g_so_far[..., half - 1 : half, :]
    later_rows = rows[..., half:, :] * jnp.exp(g_so_far[..., half:, :] - g_at_middle)
    earlier_keys = keys[..., :half, :] * jnp.exp(g_at_middle - g_so_far[..., :half, :])

    within_halves = _decayed_products(_in_halves(rows), _in_halves(keys), _in_halves(g_so_far))
    top_left, bottom_right = jnp.unstack(within_halves, axis=-3)
    top_right = jnp.zeros_like(top_left)
    bottom_left = later_rows @ earlier_keys.mT
    return jnp.block([[top_left, top_right], [bottom_left, bottom_right]])


def _decayed_products_directly(
    rows: Float[Array, "kinds *batch tokens size"],
    keys: Float[Array, "*batch tokens size"],
    g_so_far: Float[Array, "*batch tokens size"],
) -> Float[Array, "kinds *batch tokens tokens"]:
    exponent = g_so_far[..., :, None, :] - g_so_far[..., None, :, :]
    is_causal = jnp.tri(g_so_far.shape[-2], dtype=bool)
    # The mask comes before exp, because an overflow that is masked afterwards still makes the gradient NaN.
    decay = jnp.exp(jnp.where(is_causal[..., None], exponent, -jnp.inf))
    row_for_each_key = rows[..., :, None, :]
    decayed_keys = keys[..., None, :, :] * decay
    return jnp.sum(row_for_each_key * decayed_keys, axis=-1)


def _in_halves(x: Float[Array, "*batch tokens size"]) -> Float[Array, "*batch 2 half size"]:
    *batch, tokens, size = x.shape
    return x.reshape(*batch, 2, tokens // 2, size)
