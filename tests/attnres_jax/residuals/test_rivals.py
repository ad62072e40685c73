"""Rivals on their own, around stand-ins for the sublayers, which compile in a fraction of the time.

test_scheme_contract.py has them inside whole models.
"""

import jax
import numpy as np
import pytest

from attnres_jax.nn.params import bind
from attnres_jax.residuals.dispatch import run_depth
from attnres_jax.residuals.tracing import trace_scheme
from tests.support import oracle
from tests.support.helpers import initial_weights, make_config, make_model, random_weights
from tests.support.marks import slow
from tests.support.schemes import numpy_toy_branch, toy_branch

EMBEDDING = np.random.default_rng(0).normal(size=(2, 3, 8))


def declared(name, blocks, **settings):
    """Returns a scheme without weights, and the oracle's function from its weights and an embedding to its result."""
    config = make_config({"residual": {"scheme": name, **settings}, "model.blocks": blocks})

    def expected(weights, embedding):
        residuals = oracle.Residuals(weights, settings, 2 * blocks, config.model.norm_eps, numpy_toy_branch)
        return getattr(residuals, name)(embedding)

    return make_model(config).residual, expected


def read_out(scheme, weights, embedding):
    hidden, _ = run_depth(bind(scheme, weights), toy_branch, embedding)
    return hidden


@pytest.mark.parametrize(
    ("name", "blocks", "settings"),
    [
        ("gated_residual", 1, {"streams": 3, "rank_divisor": 4}),
        ("identity_hc", 1, {"streams": 3}),
        ("muddformer", 2, {}),
        ("muddformer", 2, {"mixing_norms": False}),
        ("shortcuts", 4, {}),
        ("sandwich", 1, {}),
        ("norm_scaling", 2, {}),
        ("depth_scaled", 2, {"base_blocks": 3}),
        ("delta", 2, {}),
        slow("gated_residual", 1, {"streams": 1, "rank_divisor": 100}),
        slow("muddformer", 3, {"hidden_multiple": 5}),
        slow("shortcuts", 1, {}),
        slow("shortcuts", 5, {}),
        slow("shortcuts", 2, {"unet": False}),
        slow("delta", 1, {}),
    ],
    ids=str,
)
def test_values_and_gradients_match_the_oracle(name, blocks, settings, x64):
    scheme, expected = declared(name, blocks, **settings)
    arrays = random_weights(scheme) | {"embedding": EMBEDDING}
    probe = np.random.default_rng(1).normal(size=EMBEDDING.shape)

    def probed(arrays):
        hidden = read_out(scheme, arrays, arrays["embedding"])
        return (probe * hidden).sum(), hidden

    gradient, hidden = jax.jit(jax.grad(probed, has_aux=True))(arrays)

    np.testing.assert_allclose(hidden, expected(arrays, EMBEDDING), rtol=0, atol=1e-10)
    oracle.assert_gradient(lambda arrays: (probe * expected(arrays, arrays["embedding"])).sum(), arrays, gradient)


def distance_from_prenorm(name, blocks, **settings):
    """Returns the largest difference from PreNorm's result at the initial weights. The results have an RMS of 1.

    The oracle computes both, as the test above ties each scheme to it.
    """
    results = []
    for scheme, expected in (declared(name, blocks, **settings), declared("prenorm", blocks)):
        results.append(expected(initial_weights(scheme), EMBEDDING))
    return np.abs(results[0] - results[1]).max()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("delta", {}),
        ("muddformer", {}),
        ("muddformer", {"mixing_norms": False}),
        ("shortcuts", {"unet": False}),
        ("depth_scaled", {"base_blocks": 3}),
    ],
    ids=str,
)
def test_starts_as_prenorm(name, settings):
    assert distance_from_prenorm(name, 3, **settings) < 1e-5


def test_identity_hc_starts_near_prenorm_with_streams_that_differ():
    assert 1e-4 < distance_from_prenorm("identity_hc", 1) < 0.05


def size_of_last_state(name, blocks, branch, moved=0.0, **settings):
    """Returns the RMS of the state before the final norm, with every initial weight of the scheme raised by `moved`."""
    config = make_config({"residual": {"scheme": name, **settings}, "model.blocks": blocks})
    weights = {path: weight + moved for path, weight in initial_weights(make_model(config).residual).items()}
    residuals = oracle.Residuals(weights, config.scheme_settings.model_dump(), 2 * blocks, 1e-6, branch)
    norm = residuals.norm
    residuals.norm = lambda index, x: x if index == 2 * blocks else norm(index, x)
    return np.sqrt(np.mean(getattr(residuals, name)(oracle.rms(EMBEDDING, 0)) ** 2))


def silent_branch(index, x):
    return 0.0


@pytest.mark.parametrize("blocks", [2, 16, 64])
def test_highway_starts_by_passing_about_half_of_the_embedding_at_every_depth(blocks):
    assert 0.35 < size_of_last_state("highway", blocks, silent_branch) < 0.65


def test_highway_with_a_fixed_bias_loses_the_embedding():
    assert size_of_last_state("highway", 16, silent_branch, total_gate=None) < 1e-3


def test_one_step_of_adam_cannot_blow_up_a_deep_muddformer():
    # Adam's first step moves every weight by the rate. At worst, all move in one direction.
    step = 0.04
    assert size_of_last_state("muddformer", 16, silent_branch, moved=step) < 2
    assert size_of_last_state("muddformer", 16, silent_branch, moved=step, mixing_norms=False) > 100


def test_muddformer_has_the_parameters_of_its_formulas():
    def count(**settings):
        scheme, _ = declared("muddformer", 2, **settings)
        return sum(weight.size for weight in initial_weights(scheme).values())

    width = 8
    # The first mixer has four ways over two states, and the second one way over three.
    mixers = (width * 8 + 8 * 4 * 2 + 4 * 2) + (width * 12 + 12 * 3 + 3)
    assert count(mixing_norms=False) == mixers + (5 + 2) * width
    # A gain for each of three states, and two in each mixer.
    assert count() == count(mixing_norms=False) + (3 + 2 * 2) * width


@pytest.mark.parametrize(
    "name",
    ["gated_residual", "identity_hc", "muddformer", "shortcuts", "sandwich", "norm_scaling", "depth_scaled", "delta"],
)
def test_the_declared_flops_are_those_of_the_traced_program(name):
    scheme = make_model(make_config({"variant": name, "model": {"blocks": 2, "width": 256}})).residual
    assert scheme.mixing_flops() == pytest.approx(trace_scheme(scheme).flops, rel=0.02)
