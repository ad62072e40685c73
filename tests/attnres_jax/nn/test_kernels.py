"""A kernel serves only after it has matched its plain form. Here the CPU stands for the accelerator."""

import jax
import jax.numpy as jnp
import pytest

from attnres_jax.nn import kernels


@jax.custom_vjp
def with_wrong_gradient(x):
    return jnp.sin(x)


with_wrong_gradient.defvjp(lambda x: (jnp.sin(x), x), lambda x, grad: (1.01 * jnp.cos(x) * grad,))


def without_an_engine(x):
    return jax.ffi.ffi_call("no_such_engine", jax.ShapeDtypeStruct(x.shape, x.dtype))(jax.lax.stop_gradient(x))


def pair_with_sine(fast):
    return kernels.Pair(fast, jnp.sin, tuple(kernels.random_arrays((8,))))


@pytest.mark.parametrize(
    ("fast", "reason"),
    [
        (lambda x: 1.01 * jnp.sin(x), "differs from its plain form by 1.0e-02"),
        (with_wrong_gradient, "differs from its plain form by 1.0e-02"),
        (lambda x: jnp.sin(x).at[3].set(jnp.nan), "differs from its plain form by nan"),
        (without_an_engine, "no_such_engine"),
    ],
)
def test_a_kernel_that_is_wrong_or_does_not_compile_is_left_out_with_the_reason(fast, reason):
    choice = kernels.choose("fast", "plain", "cpu", pair_with_sine, fast)
    assert choice.name == "plain" and reason in choice.obstacle
    assert kernels.choose("fast", "plain", "tpu", pair_with_sine, fast) == kernels.Choice("fast")  # It will never run.


def test_a_right_kernel_is_tried_once_even_inside_a_trace_and_can_be_switched_off(monkeypatch):
    calls = []

    def fast(x):
        calls.append(x)
        return jnp.cos(jnp.pi / 2 - x)

    def choose():
        return kernels.choose("fast", "plain", "cpu", pair_with_sine, fast)

    assert jax.jit(lambda: choose() == kernels.Choice("fast"))() and choose().obstacle is None
    assert len(calls) == 1
    monkeypatch.setenv(kernels.SWITCH, "other, fast")
    assert choose().name == "plain"
