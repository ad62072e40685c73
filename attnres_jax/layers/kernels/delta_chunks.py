"""The delta rule for one chunk of one head, and its gradient, as matmuls and masks alone.

delta_rule.py has the recurrence. Let S be the state before a chunk, and G the running sum of g inside it. What token t
writes depends on what the tokens j before it wrote:

    w_t = beta_t (v_t - (k_t exp G_t) S) - sum_j A_tj w_j,    where A_tj = beta_t sum_c k_tc k_jc exp(G_tc - G_jc)

So w = (I + A)^-1 beta (v - (k exp G) S). `solve` finds all of that which does not depend on S, and `advance` then
carries S through the chunk. `advance_backward` and `solve_backward` do the reverse.

Writing the decay as exp(G_t) exp(-G_j) would make A one matmul, but exp(-G_j) overflows. So pairs of tokens are taken
by *level*: at level h, t and j lie in the later and the earlier half of an aligned run of 2h tokens. The decay between
them is split at the run's middle into two factors of at most 1, and a matmul is safe. The inverse grows level by
level too, which unlike a power series stays bounded on repeated tokens. Every exponent is summed from g itself and is
never a difference of two sums, so a strong decay costs no accuracy.

Matmuls take their operands in the dtype of q, k and v. Sums, exponents, the inverse and the state are at least float32.
XLA and the GPU's kernels run this same code.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import Precision
from jaxtyping import Array, Bool, Float, Int

from attnres_jax.nn.norm import wide_dtype, widen

type ByKey = Float[Array, "chunk key_size"]
type ByValue = Float[Array, "chunk value_size"]
type ByPair = Float[Array, "chunk chunk"]
type HeadState = Float[Array, "key_size value_size"]


class Inputs(NamedTuple):
    """The inputs of the recurrence, or their gradients."""

    q: ByKey
    k: ByKey
    v: ByValue
    g: ByKey
    beta: Float[Array, " chunk"]


class Transition(NamedTuple):
    """How a chunk reads and changes the state S before it."""

    reads_of_state: ByKey
    """Multiplied by S, this is how much less each token writes than into an empty state."""

    query_from_start: ByKey
    """The queries, times the decay from the chunk's start up to them."""

    query_key: ByPair
    """How much each token's output takes from what each token up to it wrote."""

    key_to_end: ByKey
    """The keys, times the decay from them to the chunk's end."""

    whole_decay: Float[Array, " key_size"]
    """The share of S that survives the chunk."""


class Forward(NamedTuple):
    """What `advance` finds."""

    output: ByValue
    written: ByValue
    state_before: HeadState


class Backward(NamedTuple):
    """What `advance_backward` finds."""

    written_grad: ByValue
    state_after_grad: HeadState


def solve(x: Inputs) -> tuple[Transition, ByValue, ByPair]:
    """Returns the chunk's transition, what its tokens would write into an empty state, and (I + A)^-1."""
    dtype = x.q.dtype
    dot, wide_dot = _products(dtype)
    size = len(x.q)
    row, column = _positions(size)
    beta = x.beta[:, None]

    def add_level(level: Int[Array, ""], so_far: tuple[ByPair, ByPair]) -> tuple[ByPair, ByPair]:
        inverse, query_key = so_far
        is_pair, is_towards_middle = _level(size, level)
        decay = jnp.exp(wide_dot(is_towards_middle, x.g))
        keys = x.k * decay
        coupling = jnp.where(is_pair, beta * dot(keys, keys.T), 0.0)
        inverse = inverse - wide_dot(wide_dot(inverse, coupling), inverse)
        return inverse, jnp.where(is_pair, dot(x.q * decay, keys.T), query_key)

    identity = (row == column).astype(x.g.dtype)
    own_key = identity * _row_sums(widen(x.q) * x.k)
    inverse, query_key = jax.lax.fori_loop(0, _levels(size), add_level, (identity, own_key))

    from_start = jnp.exp(wide_dot(column <= row, x.g))
    to_end = jnp.exp(wide_dot(column > row, x.g))
    transition = Transition(
        reads_of_state=dot(inverse, beta * x.k * from_start).astype(dtype),
        query_from_start=(x.q * from_start).astype(dtype),
        query_key=query_key.astype(dtype),
        key_to_end=(x.k * to_end).astype(dtype),
        whole_decay=jnp.exp(x.g.sum(axis=0)),
    )
    return transition, dot(inverse, beta * x.v).astype(dtype), inverse.astype(dtype)


def advance(state: HeadState, chunk: Transition, written_from_empty: ByValue) -> tuple[HeadState, Forward]:
    """Returns the state after a chunk, given that before it."""
    dtype = written_from_empty.dtype
    dot, _ = _products(dtype)
    written = written_from_empty - dot(chunk.reads_of_state, state)
    output = dot(chunk.query_from_start, state) + dot(chunk.query_key, written)
    next_state = chunk.whole_decay[:, None] * state + dot(chunk.key_to_end.T, written)
    return next_state, Forward(output.astype(dtype), written.astype(dtype), state.astype(dtype))


def advance_backward(state_grad: HeadState, chunk: Transition, output_grad: ByValue) -> tuple[HeadState, Backward]:
    """Returns the gradient of the state before a chunk, given that of the state after it."""
    dtype = output_grad.dtype
    dot, _ = _products(dtype)
    written_grad = dot(chunk.query_key.T, output_grad) + dot(chunk.key_to_end, state_grad)
    through_reads = dot(chunk.query_from_start.T, output_grad) - dot(chunk.reads_of_state.T, written_grad)
    earlier_grad = chunk.whole_decay[:, None] * state_grad + through_reads
    return earlier_grad, Backward(written_grad.astype(dtype), state_grad.astype(dtype))


def solve_backward(
    x: Inputs, inverse: ByPair, written: ByValue, state: HeadState, output_grad: ByValue, grads: Backward
) -> Inputs:
    """Returns the gradients of a chunk's inputs, once the states on both sides and their gradients are known."""
    dtype = x.q.dtype
    dot, wide_dot = _products(dtype)
    size = len(x.q)
    row, column = _positions(size)
    beta = x.beta[:, None]

    # Through the solve, to its right side beta (v - (k exp G) S).
    right_grad = dot(inverse.T, grads.written_grad)
    coupling_grad = -dot(right_grad, written.T)
    query_key_grad = dot(output_grad, written.T)

    # Through the products with the states.
    from_start = jnp.exp(wide_dot(column <= row, x.g))
    to_end = jnp.exp(wide_dot(column > row, x.g))
    q_grad = dot(output_grad, state.T) * from_start
    as_reader = -dot(right_grad, state.T) * from_start
    as_writer = dot(written, grads.state_after_grad.T) * to_end
    whole_decay_grad = jnp.sum(widen(state) * grads.state_after_grad, axis=1)
    k_grad = beta * as_reader + as_writer
    beta_grad = _row_sums(right_grad * x.v) + _row_sums(as_reader * x.k)
    g_grad = wide_dot(column >= row, q_grad * x.q + beta * as_reader * x.k) + wide_dot(column < row, as_writer * x.k)
    g_grad = g_grad + (jnp.exp(x.g.sum(axis=0)) * whole_decay_grad)[None, :]

    # Through each query's product with its own key, which does not decay.
    own_key_grad = _row_sums(jnp.where(row == column, query_key_grad, 0.0))
    q_grad = q_grad + own_key_grad * x.k
    k_grad = k_grad + own_key_grad * x.q

    def add_level(level: Int[Array, ""], so_far: tuple[Array, ...]) -> tuple[Array, ...]:
        q_grad, k_grad, g_grad, beta_grad = so_far
        is_pair, is_towards_middle = _level(size, level)
        decay = jnp.exp(wide_dot(is_towards_middle, x.g))
        queries = x.q * decay
        keys = x.k * decay
        of_coupling = jnp.where(is_pair, coupling_grad, 0.0)
        of_query_key = jnp.where(is_pair, query_key_grad, 0.0)

        queries_grad = dot(of_query_key, keys)
        as_later = dot(of_coupling, keys)
        as_earlier = dot((beta * of_coupling).T, keys) + dot(of_query_key.T, queries)
        keys_grad = beta * as_later + as_earlier
        exponent_grad = queries_grad * queries + keys_grad * keys
        return (
            q_grad + queries_grad * decay,
            k_grad + keys_grad * decay,
            g_grad + wide_dot(is_towards_middle.astype(x.g.dtype).T, exponent_grad),
            beta_grad + _row_sums(as_later * keys),
        )

    totals = jax.lax.fori_loop(0, _levels(size), add_level, (q_grad, k_grad, g_grad, beta_grad))
    q_grad, k_grad, g_grad, beta_grad = totals
    v_grad = beta * right_grad
    return Inputs(q_grad.astype(dtype), k_grad.astype(dtype), v_grad.astype(dtype), g_grad, beta_grad.sum(axis=1))


def _levels(size: int) -> int:
    return size.bit_length() - 1


def _level(size: int, level: Int[Array, ""]) -> tuple[Bool[Array, "chunk chunk"], Bool[Array, "chunk chunk"]]:
    """Returns which pairs belong to a level, and for each token those whose g lies between it and its run's middle."""
    row, column = _positions(size)
    half = jnp.int32(1) << level.astype(jnp.int32)
    differing_bits = row ^ column
    is_pair = (column < row) & (differing_bits >= half) & (differing_bits < 2 * half)
    is_in_later_half = (row & half) != 0
    is_on_the_way = (is_in_later_half & (column <= row)) | (~is_in_later_half & (column > row))
    return is_pair, (differing_bits < half) & is_on_the_way


def _positions(size: int) -> tuple[Int[Array, "chunk chunk"], Int[Array, "chunk chunk"]]:
    return jax.lax.broadcasted_iota(jnp.int32, (size, size), 0), jax.lax.broadcasted_iota(jnp.int32, (size, size), 1)


def _row_sums(x: Float[Array, "chunk size"]) -> Float[Array, "chunk 1"]:
    return jnp.sum(x, axis=1, keepdims=True)


class _Product(NamedTuple):
    """A matmul that rounds its operands to `dtype`, and sums in at least float32."""

    dtype: jnp.dtype
    precision: Precision

    def __call__(self, left: Array, right: Array) -> Array:
        operands = (left.astype(self.dtype), right.astype(self.dtype))
        return jnp.dot(*operands, precision=self.precision, preferred_element_type=wide_dtype(self.dtype))


def _products(dtype: jnp.dtype) -> tuple[_Product, _Product]:
    """Returns the matmul for activations, and that for exponents and the inverse, which is finer than bfloat16."""
    wide = wide_dtype(dtype)
    if wide == dtype:
        return _Product(dtype, Precision.HIGHEST), _Product(wide, Precision.HIGHEST)
    return _Product(dtype, Precision.DEFAULT), _Product(wide, Precision.HIGH)
