import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attnres_jax.layers.kernels import delta_rule as rule
from attnres_jax.layers.kernels.delta_chunks import Inputs
from tests.support import oracle
from tests.support.helpers import assert_trees_close


def random_inputs(length, decay, dtype, size=4):
    random = np.random.default_rng(length)
    q, k, v = random.normal(size=(3, 2, length, 2, size))
    inputs = {
        "q": q,
        "k": k / np.linalg.norm(k, axis=-1, keepdims=True),
        "v": v[..., :3] if size == 4 else v,
        "g": -decay * random.uniform(size=q.shape),
        "beta": random.uniform(size=q.shape[:3]),
    }
    return {name: array.astype(dtype) for name, array in inputs.items()}


@functools.partial(jax.jit, static_argnames="chunk")
def gradient_and_output(inputs, chunk):
    def total(inputs):
        output, _ = rule.delta_rule(inputs["q"], inputs["k"], inputs["v"], inputs["g"], inputs["beta"], chunk)
        return jnp.sin(output).sum(), output

    return jax.grad(total, has_aux=True)(inputs)


@pytest.mark.parametrize(("length", "chunk"), [(1, 8), (16, 8), (37, 16), (150, 64)])
def test_the_chunkwise_form_is_the_token_recurrence(length, chunk, x64):
    inputs = random_inputs(length, 0.3, np.float64)
    gradient, output = gradient_and_output(inputs, chunk)
    np.testing.assert_allclose(output, oracle.delta_recurrence(**inputs), atol=1e-11)
    oracle.assert_gradient(lambda inputs: np.sin(oracle.delta_recurrence(**inputs)).sum(), inputs, gradient)


@functools.partial(jax.jit, static_argnums=0)
def results_and_gradients(form, inputs):
    """With a state before the first token, and a loss on that after the last."""

    def total(inputs):
        run = rule.token_by_token if form == "plain" else functools.partial(rule.in_chunks, form, 64)
        output, state = run(Inputs(*(inputs[name] for name in Inputs._fields)), inputs["state"])
        return jnp.sin(output).sum() + jnp.sin(state).sum(), {"output": output, "last state": state}

    gradient, results = jax.grad(total, has_aux=True)(inputs)
    return gradient | results


def hard_inputs(case):
    inputs = random_inputs(150, 1.0, np.float32, size=64)
    inputs["q"] /= 8
    inputs["state"] = np.random.default_rng(0).normal(size=(2, 2, 64, 64)).astype(np.float32)
    if case == "repeated tokens":
        inputs["k"][:] = inputs["k"][:, :1]
        inputs["beta"][:] = 1
    factors = {"none": 0, "repeated tokens": 1e-3, "by channel": np.geomspace(1e-3, 30, 64), "up to 1600": 1600}
    if case == "some tokens at -30":
        inputs["g"] = np.where(inputs["g"] < -0.5, -30, 0.01 * inputs["g"])
    else:
        inputs["g"] *= factors[case]
    return inputs


@pytest.mark.parametrize("form", ["xla", pytest.param(rule.KERNEL, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", ["none", "by channel", "some tokens at -30", "up to 1600", "repeated tokens"])
def test_float32_is_exact_at_any_decay_and_on_repeated_tokens(form, case):
    inputs = hard_inputs(case)
    found = jax.device_get(results_and_gradients(form, inputs))
    with jax.enable_x64(True):
        expected = jax.device_get(results_and_gradients("plain", jax.tree.map(np.float64, inputs)))
    assert_trees_close(found, expected, 1e-4)


@pytest.mark.slow
def test_the_kernel_passes_its_own_trial_in_bfloat16():
    assert rule.pair(rule.KERNEL, 32, 16, "bfloat16").error() < 2e-2
