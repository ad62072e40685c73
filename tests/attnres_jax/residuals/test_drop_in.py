"""What `ResidualStack` hands to its sublayers, and what it brings back from them."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from attnres_jax import ResidualStack, UserError

X = np.random.default_rng(0).normal(size=(2, 5, 8)).astype(np.float32)


class Scaled(nnx.Module):
    def __call__(self, x, factor=1.0):
        return factor * x


class WithBalanceLoss(nnx.Linear):
    def __call__(self, x):
        return x, jnp.sum(self.kernel[...] ** 2)


def test_a_mask_reaches_attention_and_no_other_sublayer():
    rngs = nnx.Rngs(0)
    attention = nnx.MultiHeadAttention(num_heads=2, in_features=8, decode=False, rngs=rngs)
    mlp = nnx.Sequential(nnx.Linear(8, 16, rngs=rngs), nnx.gelu, nnx.Linear(16, 8, rngs=rngs))
    stack = ResidualStack([attention, mlp, Scaled(), nnx.Linear(8, 8, rngs=rngs)], 8)
    causal = nnx.make_causal_mask(X[..., 0])
    np.testing.assert_allclose(stack(X, mask=causal)[:, :3], stack(X[:, :3], mask=causal[..., :3, :3]), atol=1e-5)
    assert not np.allclose(stack(X)[:, :3], stack(X[:, :3]), atol=1e-3)
    with pytest.raises(UserError, match="takes maks"):
        stack(X, maks=causal)


def test_a_positional_argument_reaches_the_sublayers_that_have_a_place_for_it():
    stack = ResidualStack([Scaled(), nnx.Linear(8, 8, rngs=nnx.Rngs(0))], 8, "prenorm")
    np.testing.assert_array_equal(stack(X, -0.3), stack(X, factor=-0.3))
    assert not np.allclose(stack(X, -0.3), stack(X))


def test_a_second_result_comes_back_with_its_gradient():
    stack = ResidualStack([Scaled(), WithBalanceLoss(8, 8, rngs=nnx.Rngs(0))], 8)
    hidden, (nothing, _) = stack(X)
    assert hidden.shape == X.shape and nothing is None
    gradient = nnx.grad(lambda stack: stack(X)[1][1])(stack)
    np.testing.assert_allclose(gradient.sublayers[1].kernel[...], 2 * stack.sublayers[1].kernel[...])
