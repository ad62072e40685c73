"""Each fast form of a computation, beside a plain one that must agree with it, on this machine's first device."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from attnres_jax.layers.kernels import flash
from attnres_jax.layers.kernels.delta_rule import delta_rule
from attnres_jax.layers.kernels.experts import ExpertWeights, mix_experts
from attnres_jax.nn.norm import true_to
from attnres_jax.nn.params import bind, parameters
from attnres_jax.nn.stats import Stats
from attnres_jax.residuals.attnres import BlockAttnRes, BlockSettings
from attnres_jax.residuals.dispatch import run_depth
from attnres_jax.residuals.scheme import StackShape, SublayerInput, three_inputs

# The largest error that is allowed, as a share of the largest entry of the plain form's array.
TOLERANCES = {"float32": 1e-3, "bfloat16": 5e-2}


class Pair(NamedTuple):
    """Two forms of one function, and random inputs for them."""

    fast: Callable[..., Array]
    plain: Callable[..., Array]
    inputs: tuple[PyTree[Array], ...]
    dtype: str = "float32"

    def error(self) -> float:
        """Returns the largest difference in the result or in a gradient. The plain form runs in float32."""
        inputs = jax.tree.map(lambda array: array.astype(self.dtype), self.inputs)
        found = _result_and_gradients(self.fast, inputs, self.dtype)
        widened = jax.tree.map(lambda array: array.astype(jnp.float32), inputs)
        expected = _result_and_gradients(self.plain, widened, "float32")
        errors = [np.abs(one - right).max() / np.abs(right).max() for one, right in zip(found, expected, strict=True)]
        return float(np.max(errors))


def attention(kernel_name: str, problem: flash.Problem) -> Pair:
    """Returns Splash or cuDNN beside the softmax as it is written."""
    kernel: flash.Kernel = flash.splash if kernel_name == "splash" else flash.cudnn

    def plain(query: Array, key: Array, value: Array) -> Array:
        logits = jnp.einsum("bthk,bshk->bhts", query, key)
        weights = jax.nn.softmax(logits, where=jnp.tri(problem.time, dtype=bool))
        return jnp.einsum("bhts,bshv->bthv", weights, value)

    query, key, value = _random(*((2, problem.time, 2, size) for size in (*[problem.key_size] * 2, problem.value_size)))
    return Pair(kernel, plain, (query * problem.key_size**-0.5, key, value), problem.dtype)


def depth_attention(backend: str) -> Pair:
    """Returns a two-phase back end beside the direct loop, for Block AttnRes over eight simple sublayers."""
    shape = StackShape(width=256, sublayers=8, eps=1e-6)
    scheme = BlockAttnRes(shape, BlockSettings(sublayers_per_block=2))
    params = parameters(scheme)
    embedding, *arrays = _random((2, 128, shape.width), *(param.shape for param in params.values()))
    # One array for all weights keeps those without a gradient, such as the first query, from dividing by zero.
    flat, unflatten = ravel_pytree({path: 0.3 * array for path, array in zip(params, arrays, strict=True)})

    def run(backend: str, weights: Array, embedding: Array) -> Array:
        bound = bind(scheme, unflatten(weights))
        hidden, _ = run_depth(bound, _simple_sublayer, embedding, backend=backend)
        return hidden

    return Pair(functools.partial(run, backend), functools.partial(run, "direct"), (flat, embedding))


def experts() -> Pair:
    """Returns the sorted experts beside running every token through all of them."""
    count = 8
    x, shares, *matrices = _random((2, 128, 128), (2, 128, 2), *[(count, 128, 128)] * 3)
    chosen = np.random.default_rng(0).integers(count, size=shares.shape)

    def plain(x: Array, shares: Array, weights: ExpertWeights) -> Array:
        by_expert = weights.swiglu(x[:, None], jnp.matmul)
        share_by_expert = jnp.einsum("bta,btae->bet", shares, jax.nn.one_hot(chosen, count))
        return jnp.sum(share_by_expert[..., None] * by_expert, axis=1)

    def fast(x: Array, shares: Array, weights: ExpertWeights) -> Array:
        return mix_experts(x, jnp.asarray(chosen), shares, weights)

    return Pair(fast, plain, (x, shares, ExpertWeights(*(matrix * 128**-0.5 for matrix in matrices))))


def kda() -> Pair:
    """Returns the delta rule in chunks beside the same rule token by token."""
    query, key, value, decay, beta = _random(*[(1, 128, 2, 32)] * 4, (1, 128, 2))
    inputs = (query, key / jnp.linalg.norm(key, axis=-1, keepdims=True), value, -jnp.abs(decay), jax.nn.sigmoid(beta))

    def plain(*arrays: Array) -> Array:
        def step(state: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
            query, key, value, log_decay, beta = (array[:, None] for array in token)
            output, state = delta_rule(query, key, value, log_decay, beta, chunk=1, state=state)
            return state, output[:, 0]

        _, outputs = jax.lax.scan(step, jnp.zeros((1, 2, 32, 32)), tuple(array.swapaxes(0, 1) for array in arrays))
        return outputs.swapaxes(0, 1)

    def fast(query: Array, key: Array, value: Array, log_decay: Array, beta: Array) -> Array:
        output, _ = delta_rule(query, key, value, log_decay, beta, chunk=64)
        return output

    return Pair(fast, plain, inputs)


def _simple_sublayer(index: int, x: SublayerInput) -> tuple[Array, Stats]:
    return jnp.sin(three_inputs(x).value + index), {}


def _random(*shapes: tuple[int, ...]) -> list[Array]:
    random = np.random.default_rng(0)
    return [jnp.asarray(random.standard_normal(shape, np.float32)) for shape in shapes]


def _result_and_gradients(function: Callable[..., Array], inputs: Any, dtype: str) -> list[np.ndarray]:
    def total(inputs: Any) -> tuple[Array, Array]:
        with true_to(dtype):
            result = function(*inputs).astype(jnp.float32)
        (direction,) = _random(result.shape)
        return jnp.vdot(result, direction, precision="highest"), result

    arrays = jax.tree.leaves(jax.jit(jax.grad(total, has_aux=True))(inputs))
    return [np.asarray(array, np.float32) for array in arrays]
