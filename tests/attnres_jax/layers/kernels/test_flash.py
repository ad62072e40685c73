import functools

import jax
import numpy as np
import pytest
from scipy.special import logsumexp

from attnres_jax.layers.kernels import flash, softmax_attention
from attnres_jax.layers.kernels.softmax_attention import Problem
from tests.support import oracle


@pytest.mark.slow
@pytest.mark.parametrize(
    "problem",
    [Problem(384, 1, 192, 128, "float32"), Problem(384, 2, 128, 128, "float32", window=70, has_documents=True)],
)
def test_the_tpu_kernel_in_interpret_mode_is_the_same_attention(problem):
    assert softmax_attention.pair("splash", problem).error() < 1e-4


@functools.cache
def attention_case(window, has_documents):
    random = np.random.default_rng(0)
    query = random.normal(size=(2, 384, 4, 8)) * np.array([0.1, 1, 5, 40])[:, None]
    key = random.normal(size=(2, 384, 2, 8))
    documents = np.cumsum(random.uniform(size=(2, 384)) < 0.1, axis=1) if has_documents else None
    logits = oracle.attention_logits(query, np.repeat(key, 2, axis=2), window, documents)
    return (query / 8**0.5, key, documents, window, logsumexp(logits, axis=-1)), logits.max(axis=(0, 2, 3))


@pytest.mark.parametrize("floor", [0.0, 10.0, 1000.0])
@pytest.mark.parametrize(("window", "has_documents"), [(None, False), (5, True)])
def test_the_largest_logit_is_exact_wherever_it_exceeds_the_floor(floor, window, has_documents):
    arguments, largest = attention_case(window, has_documents)
    assert largest[1] < 10 < largest[2]
    found = jax.jit(flash.largest_logits, static_argnums=3)(*arguments, floor)
    np.testing.assert_allclose(found, np.maximum(largest, floor), rtol=1e-5)


def test_no_logit_is_made_again_while_the_bounds_are_below_the_floor():
    (query, key, _, _, log_totals), _ = attention_case(None, False)
    floor = log_totals.max() + 1
    # Any logit that was made from these queries would be far above the floor.
    found = jax.jit(flash.largest_logits, static_argnums=3)(1e6 * query, key, None, None, log_totals, floor)
    np.testing.assert_allclose(found, floor)
