import jax
import jax.numpy as jnp
import numpy as np

from attnres_jax.layers.kernels import softmax_attention
from tests.support import oracle


def test_attention_in_query_blocks_is_the_same_attention(monkeypatch, x64):
    monkeypatch.setattr(softmax_attention, "QUERY_BLOCK", 4)
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 10, 2, 4))
    inputs = {"q": q, "k": k, "v": v}

    def total(inputs):
        mixed, largest = softmax_attention.causal_attention(inputs["q"], inputs["k"], inputs["v"])
        return jnp.sin(mixed).sum(), (mixed, largest)

    gradient, (mixed, largest) = jax.jit(jax.grad(total, has_aux=True))(inputs)

    np.testing.assert_allclose(np.reshape(mixed, (2, 10, -1)), oracle.attend(q, k, v), atol=1e-12)
    np.testing.assert_allclose(largest, oracle.attention_logits(q, k).max((0, 2, 3)))
    oracle.assert_gradient(lambda inputs: np.sin(oracle.attend(**inputs)).sum(), inputs, gradient)
