"""The gated delta rule of Kimi Delta Attention, in its chunkwise form.

Per head it equals this recurrence on a state S, with a log decay g <= 0 per key channel:

    S = diag(exp g_t) S;   S = S + beta_t k_t^T (v_t - k_t S);   o_t = q_t S
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from attnres_jax.layers.softmax_attention import Heads

_DIRECT_SIZE = 8

type Chunks = Float[Array, "... chunk size"]
type State = Float[Array, "batch heads key value"]


def delta_rule(
    query: Heads,
    key: Heads,
    value: Heads,
    log_decay: Heads,
    beta: Float[Array, "batch time heads"],
    chunk: int,
    state: State | None = None,
) -> tuple[Heads, State]:
    """The outputs and the last state. Inputs are float32 or wider. `chunk` is a power of two, of any size."""
    batch, time, heads, _ = value.shape
    if state is None:
        state = jnp.zeros_like(value, shape=(batch, heads, key.shape[-1], value.shape[-1]))
    if time == 1:
        q, k, g = (x[:, 0, :, :, None] for x in (query, key, log_decay))
        state *= jnp.exp(g)
        state += k * (beta[:, 0, :, None] * (value[:, 0] - jnp.sum(k * state, axis=-2)))[:, :, None]
        return jnp.sum(q * state, axis=-2)[:, None], state

    def in_chunks(x: Heads) -> Float[Array, "chunks batch heads chunk size"]:
        # A padded position has no key and no decay, so it leaves the state as it is.
        x = jnp.pad(x, ((0, 0), (0, -time % chunk), (0, 0), (0, 0)))
        return x.reshape(batch, -1, chunk, heads, x.shape[-1]).transpose(1, 0, 3, 2, 4)

    q, k, v, g, b = map(in_chunks, (query, key, value, log_decay, beta[..., None]))
    total = jnp.cumsum(g, axis=-2)
    key_key, query_key = _decayed_products(jnp.stack([k, q]), k, total)
    right = b * jnp.concatenate([v, k * jnp.exp(total)], axis=-1)
    solved = jax.scipy.linalg.solve_triangular(jnp.tril(b * key_key, -1), right, lower=True, unit_diagonal=True)
    u, w = jnp.split(solved, [v.shape[-1]], axis=-1)
    last = total[..., -1:, :]

    def one_chunk(state: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        u, w, decayed_q, query_key, decayed_k, kept = inputs
        written = u - w @ state
        return kept.mT * state + decayed_k.mT @ written, decayed_q @ state + query_key @ written

    inputs = (u, w, q * jnp.exp(total), query_key, k * jnp.exp(last - total), jnp.exp(last))
    state, output = jax.lax.scan(one_chunk, state, inputs)
    return output.transpose(1, 0, 3, 2, 4).reshape(batch, -1, heads, v.shape[-1])[:, :time], state


def _decayed_products(rows: Chunks, keys: Chunks, total: Chunks) -> Float[Array, "... chunk chunk"]:
    """sum_c rows_ic keys_jc exp(total_ic - total_jc) for j <= i, else 0.

    exp(total_i) exp(-total_j) would be one matmul, but overflows. Where i and j lie in different halves,
    the exponent splits at the middle into two that are both <= 0. Each half is then the same problem.
    """
    size = total.shape[-2]
    if size <= _DIRECT_SIZE:
        exponent = total[..., :, None, :] - total[..., None, :, :]
        # Masked before exp: an overflow that is masked afterwards still makes the gradient NaN.
        decay = jnp.exp(jnp.where(jnp.tri(size, dtype=bool)[..., None], exponent, -jnp.inf))
        return jnp.sum(rows[..., :, None, :] * (keys[..., None, :, :] * decay), axis=-1)
    half = size // 2
    middle = total[..., half - 1 : half, :]
    later = rows[..., half:, :] * jnp.exp(total[..., half:, :] - middle)
    earlier = keys[..., :half, :] * jnp.exp(middle - total[..., :half, :])
    halves = (x.reshape(*x.shape[:-2], 2, half, -1) for x in (rows, keys, total))
    first, second = jnp.unstack(_decayed_products(*halves), axis=-3)
    return jnp.block([[first, jnp.zeros_like(first)], [later @ earlier.mT, second]])
