"""Each back end's two phases and their gradients, against the formula in NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from attnres_jax.residuals.two_phase import operators
from tests.support import oracle
from tests.support.helpers import (
    assert_trees_close,
)
from tests.support.marks import slow

BACKENDS = ["xla", "pallas_tpu", "pallas_gpu"]


def through_both_phases(backend, given):
    """Two sites share three sources, and the second merges two more. Later sites use the sources again."""
    queries, sources = list(given["queries"]), list(given["sources"])
    (first, second), settled = operators.attend(backend, 0.01, queries, sources[:3])
    merged, fresh = operators.merge(backend, 0.01, (queries[1], given["gain"]), second, sources[3:])
    return jnp.stack([first.mix, merged, *settled, *fresh])


def by_the_formula(given):
    def mix(query, values):
        return (softmax(oracle.rms(values, 0.01) @ query, axis=0)[..., None] * values).sum(0)

    (first, second), sources = given["queries"], given["sources"]
    return np.stack([mix(first, sources[:3]), oracle.rms(mix(second, sources), 0.01) * given["gain"], *sources])


def operands(tokens, width=128, query_scale=0.1):
    random = np.random.default_rng(0)
    queries, sources = query_scale * random.normal(size=(2, width)), random.normal(size=(5, *tokens, width))
    return {
        "queries": queries,
        "gain": random.normal(size=width),
        "sources": sources * random.uniform(0.1, 2, (5, 1, 1, 1)),
    }


def value_and_gradient(backend, given):
    def total(given):
        found = through_both_phases(backend, given)
        return jnp.sin(found.astype(given["gain"].dtype)).sum(), found

    gradient, found = jax.jit(jax.grad(total, has_aux=True))(given)
    return found, gradient


@functools.cache
def rounded_operands(tokens, dtype):
    """Returns operands with sources of `dtype`, the same numbers in float64, and the gradient at those."""
    given = jax.tree.map(np.float32, operands(tokens))
    given["sources"] = given["sources"].astype(jnp.dtype(dtype))
    exact = jax.tree.map(np.float64, given)
    with jax.enable_x64(True):
        _, gradient = jax.device_get(value_and_gradient("xla", exact))
    return given, exact, gradient


def test_the_backward_pass_is_the_formulas_gradient(x64):
    given = operands((2, 3), width=8)
    found, gradient = value_and_gradient("xla", given)
    np.testing.assert_allclose(found, by_the_formula(given), atol=1e-12, rtol=0)
    oracle.assert_gradient(lambda given: np.sin(by_the_formula(given)).sum(), given, gradient)


@pytest.mark.parametrize(
    ("backend", "tokens", "dtype", "tolerance"),
    [
        slow("pallas_tpu", (3, 350), "float32", 1e-5),  # Several tiles to a core, and a last one that is part padding.
        slow("pallas_gpu", (2, 5), "float32", 1e-5),
        *((backend, (2, 3), "bfloat16", 2**-5) for backend in BACKENDS),  # A few roundings of 2^-8.
    ],
)
def test_each_back_end_gives_the_formula_and_its_gradient(backend, tokens, dtype, tolerance):
    given, exact, expected = rounded_operands(tokens, dtype)
    found, gradient = value_and_gradient(backend, given)
    assert found.dtype == gradient["sources"].dtype == dtype
    assert_trees_close({"rows": np.float64(found)}, {"rows": by_the_formula(exact)}, tolerance)
    assert_trees_close(jax.tree.map(np.float64, gradient), expected, tolerance)


@pytest.mark.parametrize("width", [7, 24, 128])
def test_decoding_gives_the_formula_at_any_width(width):
    given = operands((3, 1), width)
    found = through_both_phases("one_token", jax.tree.map(np.float32, given))
    np.testing.assert_allclose(found, by_the_formula(given), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["xla", "pallas_tpu", "one_token"])
def test_huge_scores_pick_one_source_and_a_zero_source_does_no_harm(backend):
    given = operands((1, 4), query_scale=1e5)
    given["sources"][1] = 0
    narrow = jax.tree.map(np.float32, given)
    np.testing.assert_allclose(through_both_phases(backend, narrow), by_the_formula(given), atol=1e-4)
    if backend != "one_token":
        assert all(np.isfinite(leaf).all() for leaf in value_and_gradient(backend, narrow)[1].values())
