"""The mixing matrix of every scheme, against the pass that it was computed from."""

import jax
import numpy as np
import pytest

from attnres_jax.diagnostics import depth_weights, mixing
from attnres_jax.diagnostics.trace import trace_depth
from tests.support.helpers import make_config
from tests.support.marks import slow_except
from tests.support.schemes import CASES, random_scheme, toy_branch


def traced(residual):
    config = make_config({"residual": residual})
    scheme = random_scheme(config, np.float32)
    embedding = np.random.default_rng(0).normal(size=(2, 6, 8)).astype(np.float32)
    trace = jax.jit(lambda embedding: trace_depth(scheme, toy_branch, embedding))(embedding)
    return scheme, jax.device_get(trace)


@pytest.mark.parametrize("case", slow_except(["prenorm", "block", "full"], [case for case in CASES if case != "mrla"]))
def test_m_times_the_sources_is_each_sublayers_real_input(case):
    scheme, trace = traced(CASES[case])
    rows = list(mixing.mixing_rows(scheme, trace))
    for index, (row, real) in enumerate(zip(rows, trace.inputs, strict=True)):
        rebuilt = mixing.sublayer_input(scheme, index, (row * np.stack(trace.sources)).sum(0))
        np.testing.assert_allclose(rebuilt, real, rtol=0, atol=1e-5 * np.abs(real).max())
    found = mixing.summarize(scheme, trace)
    if case == "prenorm":
        np.testing.assert_array_equal(found.matrix, np.tri(7))
    if case in ("prenorm", "highway", "postnorm", "full"):
        assert found.semiseparable_rank == (4 if case == "full" else 1)
    if CASES[case]["scheme"] in ("block", "full") and case != "full-sigmoid":
        np.testing.assert_allclose(np.sum(depth_weights.mean_weights(scheme, trace), axis=1), 1, atol=1e-6)


def test_streams_bound_the_rank():
    assert mixing.summarize(*traced({"scheme": "mhc_lite", "streams": 2})).semiseparable_rank == 2


def test_mrla_has_no_matrix():
    assert mixing.summarize(*traced({"scheme": "mrla"})) is None
