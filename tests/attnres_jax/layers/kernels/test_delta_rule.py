import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attnres_jax.layers.kernels.delta_rule import delta_rule
from tests.support import oracle


def random_inputs(length, decay, dtype):
    random = np.random.default_rng(length)
    q, k, v = random.normal(size=(3, 2, length, 2, 4))
    inputs = {
        "q": q,
        "k": k / np.linalg.norm(k, axis=-1, keepdims=True),
        "v": v[..., :3],
        "g": -decay * random.uniform(size=q.shape),
        "beta": random.uniform(size=q.shape[:3]),
    }
    return {name: array.astype(dtype) for name, array in inputs.items()}


@functools.partial(jax.jit, static_argnames="chunk")
def gradient_and_output(inputs, chunk):
    def total(inputs):
        output, _ = delta_rule(inputs["q"], inputs["k"], inputs["v"], inputs["g"], inputs["beta"], chunk)
        return jnp.sin(output).sum(), output

    return jax.grad(total, has_aux=True)(inputs)


@pytest.mark.parametrize(("length", "chunk"), [(1, 8), (16, 8), (37, 16), (150, 64)])
def test_the_chunkwise_form_is_the_token_recurrence(length, chunk, x64):
    inputs = random_inputs(length, 0.3, np.float64)
    gradient, output = gradient_and_output(inputs, chunk)
    np.testing.assert_allclose(output, oracle.delta_recurrence(**inputs), atol=1e-11)
    oracle.assert_gradient(lambda inputs: np.sin(oracle.delta_recurrence(**inputs)).sum(), inputs, gradient)


@pytest.mark.parametrize("decay", [0.0, 16.0, 16.0 * 100])
def test_it_stays_finite_and_right_under_the_strongest_decay(decay):
    inputs = random_inputs(100, decay, np.float32)
    gradient, output = gradient_and_output(inputs, 64)
    assert all(np.isfinite(leaf).all() for leaf in gradient.values())
    expected = oracle.delta_recurrence(**jax.tree.map(np.float64, inputs))
    np.testing.assert_allclose(output, expected, atol=1e-3 * np.abs(expected).max())
