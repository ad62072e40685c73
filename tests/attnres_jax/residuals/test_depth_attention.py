"""The bare operator, against the paper's formula in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

import attnres_jax
from attnres_jax.residuals.depth_attention import stacked_depth_attention
from tests.support import oracle


def formula(query, sources, gain, eps):
    values = np.stack(sources).astype(np.float64)
    return (softmax((oracle.rms(values, eps) * gain) @ query, axis=0)[..., None] * values).sum(0)


@settings(max_examples=10)
@given(
    count=st.integers(1, 6),
    tokens=st.sampled_from([(), (3,), (2, 3)]),
    scale=st.sampled_from([1e-3, 1.0, 1e3]),
    seed=st.integers(0, 99),
)
def test_both_forms_of_the_operator_follow_the_formula(count, tokens, scale, seed):
    random = np.random.default_rng(seed)
    query, gain = random.normal(size=(2, 8)).astype(np.float32)
    sources = list(scale * random.normal(size=(count, *tokens, 8)).astype(np.float32))
    for form in (attnres_jax.depth_attention, stacked_depth_attention):
        found = jax.jit(form)(query, sources, gain, 1e-5)
        np.testing.assert_allclose(found, formula(query, sources, gain, 1e-5), atol=1e-5 * scale, rtol=0)


def test_the_operator_has_the_formulas_gradient(x64):
    random = np.random.default_rng(0)
    inputs = {"query": random.normal(size=8), "gain": random.normal(size=8), "sources": random.normal(size=(4, 3, 8))}

    def total(function, xp):
        return lambda given: xp.sin(function(given["query"], list(given["sources"]), given["gain"], 1e-6)).sum()

    oracle.assert_gradient(
        total(formula, np), inputs, jax.jit(jax.grad(total(attnres_jax.depth_attention, jnp)))(inputs)
    )


def test_the_operator_mixes_bfloat16_in_float32():
    random = np.random.default_rng(0)
    query, sources = random.normal(size=64), list(jnp.asarray(random.normal(size=(9, 5, 64)), jnp.bfloat16))
    found = attnres_jax.depth_attention(query, sources)
    assert found.dtype == jnp.bfloat16
    np.testing.assert_allclose(found.astype(float), formula(query, sources, 1, 1e-6), rtol=2**-8, atol=1e-5)


def test_the_operator_stays_finite_on_zero_sources_and_huge_scores():
    sources = [jnp.zeros((2, 4)), jnp.ones((2, 4))]
    gradient = jax.grad(lambda *args: attnres_jax.depth_attention(*args).sum(), (0, 1))(jnp.full(4, 1e6), sources)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


@pytest.mark.parametrize(
    ("query", "sources"),
    [(np.ones(4), []), (np.ones(4), [np.ones((2, 4)), np.ones((1, 4))]), (np.ones(1), [np.ones(4)])],
)
def test_the_operator_refuses_shapes_that_would_broadcast(query, sources):
    with pytest.raises(attnres_jax.UserError, match="shape"):
        attnres_jax.depth_attention(query, sources)
