"""The two-phase loop, against the oracle and the direct loop."""

import functools
import re

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnres_jax.residuals.dispatch import run_depth
from attnres_jax.residuals.two_phase.loop import TwoPhaseLoop
from tests.support import oracle
from tests.support.helpers import (
    in_float64,
    make_config,
    make_program,
    random_batch,
    random_weights,
)
from tests.support.marks import slow
from tests.support.schemes import random_scheme, toy_branch


@pytest.mark.slow
@settings(max_examples=8)
@given(blocks=st.integers(2, 9), size=st.integers(1, 7), data=st.data())
def test_two_phases_equal_the_direct_loop_wherever_a_pipeline_cuts_it(blocks, size, data):
    config = make_config({"variant": "block", "model.blocks": blocks, "residual.sublayers_per_block": size})
    sublayers = 2 * blocks
    cut = data.draw(st.integers(1, sublayers - 1))
    embedding = np.random.default_rng(0).normal(size=(1, 2, 8))

    with jax.enable_x64(True):
        scheme = random_scheme(config)
        first = TwoPhaseLoop(scheme, toy_branch, False, "one_token")
        carry, _ = first.run(range(cut), embedding)
        second = TwoPhaseLoop(scheme, toy_branch, False, "one_token")
        for site, sealed in zip(range(0, cut, size), first.sealed, strict=True):
            second.seal(site, sealed)
        found, stats = second.finish(range(cut, sublayers), carry)
        expected, _ = run_depth(scheme, toy_branch, embedding, backend="direct")
        np.testing.assert_allclose(found, expected, atol=1e-11)
    assert len(stats) == sublayers - cut


@pytest.mark.parametrize(("size", "remat"), [slow(1, True), slow(1, False), slow(3, True), (4, False)])
def test_a_deep_model_has_the_oracles_gradient(size, remat, x64):
    layer = {"variant": "block", "model": {"blocks": 6, "remat": remat}, "residual.sublayers_per_block": size}
    config = in_float64(make_config(layer))
    program, batch = make_program(config), random_batch(config)
    weights = random_weights(program.model)
    loss, gradient, _ = jax.jit(program.loss_and_gradient)(weights, batch)
    np.testing.assert_allclose(loss, oracle.loss(weights, batch, config), rtol=1e-12)
    oracle.assert_gradient(functools.partial(oracle.loss, batch=batch, config=config), weights, gradient)


def test_remat_recomputes_no_sublayer_twice():
    def matmuls(backend):
        # Its second block's three sites share two sources, so both phases run.
        model = {"blocks": 3, "remat": True, "depth_backend": backend}
        program = make_program(make_config({"variant": "block", "model": model, "residual.sublayers_per_block": 3}))
        lowered = jax.jit(program.loss_and_gradient).lower(program.abstract_state.weights, random_batch(program.config))
        return len(re.findall(r"stablehlo.dot_general.*x12xf32>$", lowered.as_text(), re.M))  # Of the MLPs' width.

    assert matmuls("xla") == matmuls("direct") > 0
