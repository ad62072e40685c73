"""The rule for every accelerator kernel: it serves a run only after it has matched its plain form on that device.

A kernel comes with a function that makes a `Pair`. `choose` runs that pair once in a process, and a kernel that fails
to compile or gives other numbers is left out, with the reason. `attnres doctor` prints the same comparisons.
"""

import concurrent.futures
import functools
import os
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from attnres_jax.nn.norm import true_to

# The largest error that is allowed, as a share of the largest entry of the plain form's array.
TOLERANCES = {"float32": 1e-3, "bfloat16": 5e-2}
# Names the kernels to do without, separated by commas. It is the remedy for one that crashes the process.
SWITCH = "ATTNRES_SKIP_KERNELS"


class Choice(NamedTuple):
    """The form in which something is computed."""

    name: str

    obstacle: str | None = None
    """Why an accelerator does without its kernel, and so is slower."""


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


def choose(kernel: str, plain: str, platform: str, make_pair: Callable[..., Pair], *problem: Hashable) -> Choice:
    """Returns the choice of `kernel` if `make_pair(*problem)` agrees on this machine, and otherwise that of `plain`.

    A program for a platform that is not attached will never run, so it takes the kernel untried.
    """
    if kernel in os.environ.get(SWITCH, "").replace(" ", "").split(","):
        return Choice(plain, f"{SWITCH} names {kernel}")
    failure = _failure(make_pair, problem) if platform == jax.default_backend() else None
    return Choice(kernel) if failure is None else Choice(plain, f"{kernel} {failure}")


def random_arrays(*shapes: tuple[int, ...]) -> list[Array]:
    """Returns the same standard normal arrays every time, as the inputs of a `Pair`."""
    random = np.random.default_rng(0)
    return [jnp.asarray(random.standard_normal(shape, np.float32)) for shape in shapes]


@functools.cache
def _failure(make_pair: Callable[..., Pair], problem: tuple[Hashable, ...]) -> str | None:
    def compare() -> str | None:
        pair = make_pair(*problem)
        error = pair.error()
        return None if error <= TOLERANCES[pair.dtype] else f"differs from its plain form by {error:.1e} on this device"

    # A new thread is outside the caller's trace and its mesh, so this computes on one local device.
    with concurrent.futures.ThreadPoolExecutor(max_workers=1) as thread:
        try:
            return thread.submit(compare).result()
        except Exception as error:
            return f"fails on this device ({(str(error).strip() or type(error).__name__).splitlines()[0][:200]})"


def _result_and_gradients(function: Callable[..., Array], inputs: Any, dtype: str) -> list[np.ndarray]:
    def total(inputs: Any) -> tuple[Array, Array]:
        with true_to(dtype):
            result = function(*inputs).astype(jnp.float32)
        direction = np.random.default_rng(1).standard_normal(result.shape, np.float32)
        return jnp.vdot(result, direction, precision="highest"), result

    arrays = jax.tree.leaves(jax.jit(jax.grad(total, has_aux=True))(inputs))
    return [np.asarray(array, np.float32) for array in arrays]
