"""Each back end's two phases and their gradients, against the formula in NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from attnres_jax.residuals.two_phase import operators
from attnres_jax.residuals.two_phase.formulas import Form
from tests.support import oracle
from tests.support.helpers import (
    assert_trees_close,
)
from tests.support.marks import slow

BACKENDS = ["xla", "pallas_tpu", "pallas_gpu"]


def form_of(given, key_share, value_norm):
    width = len(given["gain"])
    return Form(0.01, width, int(key_share * width), value_norm)


def through_both_phases(backend, given, key_share=1, value_norm=False):
    """Two sites share three sources, and the second merges two more. Later sites use the sources again."""
    form = form_of(given, key_share, value_norm)
    queries, sources = list(form.key_part(given["queries"])), list(given["sources"])
    (first, second), settled = operators.attend(backend, form, queries, sources[:3])
    merged, fresh = operators.merge(backend, form, (queries[1], given["gain"]), second, sources[3:])
    return jnp.stack([first.mix, merged, *settled, *fresh])


def by_the_formula(given, key_share=1, value_norm=False):
    def mix(query, sources):
        key = slice(-int(key_share * len(query)), None)
        values = oracle.rms(sources, 0.01) if value_norm else sources
        return (softmax(oracle.rms(sources[..., key], 0.01) @ query[key], axis=0)[..., None] * values).sum(0)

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


def value_and_gradient(backend, given, *form):
    def total(given):
        found = through_both_phases(backend, given, *form)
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
        slow("pallas_gpu", (3, 1500), "float32", 1e-5),
        *((backend, (2, 3), "bfloat16", 2**-5) for backend in BACKENDS),  # A few roundings of 2^-8.
    ],
)
def test_each_back_end_gives_the_formula_and_its_gradient(backend, tokens, dtype, tolerance):
    given, exact, expected = rounded_operands(tokens, dtype)
    found, gradient = value_and_gradient(backend, given)
    assert found.dtype == gradient["sources"].dtype == dtype
    assert_trees_close({"rows": np.float64(found)}, {"rows": by_the_formula(exact)}, tolerance)
    assert_trees_close(jax.tree.map(np.float64, gradient), expected, tolerance)


@pytest.mark.parametrize("backend", ["xla", "one_token", slow("pallas_tpu"), slow("pallas_gpu")])
@pytest.mark.parametrize("form", [(1, True), (0.25, False), (0.25, True)])
def test_normed_values_and_sliced_keys_give_the_formula_and_its_gradient(backend, form, x64):
    given = operands((2, 3), width=12, query_scale=0.5)
    np.testing.assert_allclose(through_both_phases(backend, given, *form), by_the_formula(given, *form), atol=1e-12)
    if backend != "one_token":
        _, gradient = value_and_gradient(backend, given, *form)
        oracle.assert_gradient(lambda given: np.sin(by_the_formula(given, *form)).sum(), given, gradient)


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
