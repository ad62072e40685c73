"""The gated delta rule, which is the recurrence inside Kimi Delta Attention.

Each head has a state S, a matrix that maps keys to values. Token t has a query q, a key k, a value v, a strength beta,
and a log decay g <= 0 for each key channel. It does this:

    S = diag(exp g) S           forget a little
    w = beta (v - k S)          see how wrong the state is about this key
    S = S + k^T w               write the correction
    output = q S

`token_by_token` is just that. It would leave an accelerator idle, so `delta_rule` cuts the sequence into chunks. Most
of the work is then done for all chunks at once, and a scan of four matmuls a chunk carries S along. delta_chunks.py has
those formulas, which run in XLA or, on a GPU, as the kernels of delta_gpu.py.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from attnres_jax.base.arithmetic import round_up
from attnres_jax.layers.kernels import delta_chunks
from attnres_jax.layers.kernels.delta_chunks import Inputs
from attnres_jax.nn import kernels
from attnres_jax.nn.sharding import per_device, platform

KERNEL = "delta_gpu"

type PerKeyChannel = Float[Array, "batch time heads key_size"]
type PerValueChannel = Float[Array, "batch time heads value_size"]
type Strengths = Float[Array, "batch time heads"]
type State = Float[Array, "batch heads key_size value_size"]


def delta_rule(
    query: PerKeyChannel,
    key: PerKeyChannel,
    value: PerValueChannel,
    log_decay: PerKeyChannel,
    beta: Strengths,
    chunk: int,
    state: State | None = None,
) -> tuple[PerValueChannel, State]:
    """Runs the recurrence over a sequence.

    Args:
        query: q in the formulas above. Its dtype is that of k, of v, of the output and of the matmuls' operands.
        key: k.
        value: v.
        log_decay: g, which must be finite and not positive. It is at least float32, as beta and the state are.
        beta: How strongly each token writes.
        chunk: The tokens in a chunk. It is any power of two, and need not divide the length.
        state: The state before the first token, by default zero.

    Returns:
        The output of each token, and the state after the last.
    """
    batch, time, heads, size = key.shape
    inputs = Inputs(query, key, value, log_decay, beta)
    if state is None:
        state = jnp.zeros((batch, heads, size, value.shape[-1]), log_decay.dtype)
    if time == 1:
        return token_by_token(inputs, state)

    form = choose(platform(), size, chunk, query.dtype.name).name
    run: Callable[..., Any] = functools.partial(in_chunks, form, chunk)
    if form == KERNEL:
        layouts = [("batch", None, "heads"), ("batch", "heads")]
        run = per_device(run, inputs=layouts, outputs=layouts)
    return run(inputs, state)


def choose(platform_name: str, size: int, chunk: int, dtype: str) -> kernels.Choice:
    """Decides between the GPU's kernels and XLA, for heads of `size` channels."""
    if platform_name != "gpu":
        return kernels.Choice("xla")
    if dtype != "bfloat16":
        return kernels.Choice("xla", "the kernel needs model.dtype: bfloat16")
    if size not in (16, 32, 64, 128) or chunk not in (16, 32, 64):
        return kernels.Choice("xla", "the kernel needs heads of 16, 32, 64 or 128, in chunks of 16, 32 or 64")
    return kernels.choose(KERNEL, "xla", platform_name, pair, KERNEL, size, chunk, dtype)


def pair(form: str, size: int, chunk: int, dtype: str) -> kernels.Pair:
    """Returns a form in chunks beside the recurrence, with decays from next to none down to -30 a token."""
    shape = (2, 3 * chunk - 1, 2, size)
    query, key, value, step, beta = kernels.random_arrays(*[shape] * 4, shape[:3])
    key = key / jnp.linalg.norm(key, axis=-1, keepdims=True)
    log_decay = -jnp.geomspace(1e-3, 30, size) * jax.nn.sigmoid(step)

    def output(run: Callable[..., Any], q: Array, k: Array, v: Array, g: Array, beta: Array) -> Array:
        inputs = Inputs(q, k, v, g.astype(jnp.float32), beta.astype(jnp.float32))
        return run(inputs, jnp.zeros((2, 2, size, size), jnp.float32))[0]

    fast = functools.partial(output, functools.partial(in_chunks, form, chunk))
    plain = functools.partial(output, token_by_token)
    return kernels.Pair(fast, plain, (query, key, value, log_decay, jax.nn.sigmoid(beta)), dtype)


def token_by_token(inputs: Inputs, state: State) -> tuple[PerValueChannel, State]:
    """The plain form, which generation takes."""

    def one_token(state: State, x: Inputs) -> tuple[State, Float[Array, "batch heads value_size"]]:
        # These three become columns, which line up with the rows of the state.
        q, k, g = x.q[..., None], x.k[..., None], x.g[..., None]
        state = state * jnp.exp(g)
        error = x.v - jnp.sum(k * state, axis=-2)
        written = x.beta[..., None] * error
        state = state + k * written[:, :, None]
        return state, jnp.sum(q * state, axis=-2).astype(x.v.dtype)

    state, outputs = jax.lax.scan(one_token, state, jax.tree.map(lambda array: array.swapaxes(0, 1), inputs))
    return outputs.swapaxes(0, 1), state


def in_chunks(form: str, chunk: int, inputs: Inputs, state: State) -> tuple[PerValueChannel, State]:
    """The fast form, in XLA or as `KERNEL`."""
    batch, time, heads, _ = inputs.v.shape

    def cut(x: Float[Array, "batch time heads *size"]) -> Float[Array, "chunks batch heads chunk *size"]:
        # A padded position has no key and no decay, so it leaves the state as it is.
        padding = [(0, 0), (0, round_up(time, chunk) - time)] + [(0, 0)] * (x.ndim - 2)
        by_chunk = jnp.pad(x, padding).reshape(batch, -1, chunk, *x.shape[2:])
        return by_chunk.swapaxes(0, 1).swapaxes(2, 3)

    by_chunk, state = _run(form, jax.tree.map(cut, inputs), state)
    output = by_chunk.swapaxes(2, 3).swapaxes(0, 1).reshape(batch, -1, heads, by_chunk.shape[-1])
    return output[:, :time], state


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run(form: str, inputs: Inputs, state: State) -> tuple[Array, State]:
    result, _ = _forward(form, inputs, state)
    return result


@functools.partial(jax.jit, static_argnums=0)  # Under `jit`, the layers of a model are traced once.
def _forward(form: str, inputs: Inputs, state: State) -> tuple[tuple[Array, State], Any]:
    each, across = _drivers(form)
    transitions, written_from_empty, inverses = each(delta_chunks.solve, inputs)
    state, found = across(delta_chunks.advance, state, transitions, written_from_empty, reverse=False)
    return (found.output, state), (inputs, transitions, inverses, found.written, found.state_before)


@functools.partial(jax.jit, static_argnums=0)
def _backward(form: str, saved: Any, result_grads: tuple[Array, State]) -> tuple[Inputs, State]:
    each, across = _drivers(form)
    inputs, transitions, inverses, written, states = saved
    output_grad, state_grad = result_grads
    state_grad, grads = across(delta_chunks.advance_backward, state_grad, transitions, output_grad, reverse=True)
    return each(delta_chunks.solve_backward, inputs, inverses, written, states, output_grad, grads), state_grad


_run.defvjp(_forward, _backward)


def each_chunk(formula: Callable[..., Any], *operands: Any) -> Any:
    """Applies a formula to each chunk of each head."""
    of_all_heads = jax.vmap(jax.vmap(formula))
    if platform() == "cpu":
        # Taken one after another, a chunk's temporaries stay in the cache.
        return jax.lax.map(lambda chunk: of_all_heads(*chunk), operands)
    return jax.vmap(of_all_heads)(*operands)


def across_chunks(formula: Callable[..., Any], state: State, shared: Any, by_value: Array, reverse: bool) -> Any:
    """Scans `formula(state, shared, by_value)` over each head's chunks. Returns the last state, and what it found."""
    of_all_heads = jax.vmap(jax.vmap(formula))
    return jax.lax.scan(lambda state, chunk: of_all_heads(state, *chunk), state, (shared, by_value), reverse=reverse)


def _drivers(form: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    if form != KERNEL:
        return each_chunk, across_chunks
    from attnres_jax.layers.kernels import delta_gpu

    return delta_gpu.each_chunk, delta_gpu.across_chunks
