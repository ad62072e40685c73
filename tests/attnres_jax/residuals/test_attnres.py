import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

import attnres_jax
from attnres_jax.nn.params import bind
from attnres_jax.residuals.attnres import BlockAttnRes, BlockSettings
from attnres_jax.residuals.depth_attention import stacked_depth_attention
from attnres_jax.residuals.evaluation import run_depth
from attnres_jax.residuals.scheme import StackShape
from tests.support import oracle
from tests.support.helpers import initial_weights, make_config, make_model, make_program, random_batch, random_weights


def logits_of(config, weights):
    model = make_model(config)
    return np.asarray(jax.jit(lambda w, tokens: bind(model, w)(tokens))(weights, random_batch(config)[:, :-1]))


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


@pytest.mark.parametrize("variant", ["block", "full"])
def test_starts_with_zero_queries_and_prenorms_logits(variant):
    base, config = (make_config({"variant": name, "model.norm_eps": 1e-12}) for name in ("prenorm", variant))
    weights = make_program(config).initial_weights()
    assert not np.any(weights["residual.queries"])
    np.testing.assert_allclose(
        logits_of(config, weights), logits_of(base, initial_weights(make_model(base))), atol=2e-5
    )


def test_block_of_one_is_full_and_block_of_two_is_not():
    full = make_config({"variant": "full"})
    weights = random_weights(make_model(full), np.float32)
    one, two = (make_config({"variant": "block", "residual.sublayers_per_block": size}) for size in (1, 2))
    np.testing.assert_array_equal(logits_of(one, weights), logits_of(full, weights))
    assert np.abs(logits_of(two, weights) - logits_of(full, weights)).max() > 0.1


@pytest.mark.parametrize(("blocks", "size"), [(12, 5), (13, 3), (14, 4), (16, 4), (17, 7)])
def test_depths_that_the_block_size_need_not_divide(blocks, size):
    config = make_config({"variant": "block", "model.blocks": blocks, "residual.sublayers_per_block": size})
    weights = random_weights(make_model(config), np.float32)
    expected = oracle.logits(jax.tree.map(np.float64, weights), random_batch(config)[:, :-1], config)
    np.testing.assert_allclose(logits_of(config, weights), expected, atol=1e-4 * np.abs(expected).max())


class Recorder(BlockAttnRes):
    """Runs the real bookkeeping on sets of output numbers instead of arrays."""

    def _prepare(self, value, sites):
        return value

    def read(self, index, carry, sources):
        return [*sources, *([] if self.seals(index) else [carry])], None


@given(sublayers=st.integers(1, 36), size=st.integers(1, 9), window=st.none() | st.integers(1, 4))
def test_every_site_sees_each_output_once_and_in_the_right_source(sublayers, size, window):
    scheme = Recorder(StackShape(4, sublayers, 1e-6), BlockSettings(sublayers_per_block=size, window=window))
    seen = []

    def branch(index, sources):
        seen.append(sources)
        return 2 ** (index + 1), {}  # One bit per output, so a sum names its terms.

    final, _ = run_depth(scheme, branch, 1, remat=False)
    for index, sources in enumerate([*seen, final]):
        assert sources == oracle.attnres_sources([2**i for i in range(index + 1)], size, window)
        assert scheme.source_count(index) == len(sources)
    if size == 1 and window is None:
        assert len(final) == sublayers + 1


@pytest.mark.parametrize(("blocks", "size"), [(1, 2), (4, 2), (12, 3), (16, 4), (17, 4)])
def test_the_default_is_about_eight_blocks_and_never_full(blocks, size):
    assert make_model(make_config({"variant": "block", "model.blocks": blocks})).residual.block_size == size


@pytest.mark.slow
@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize(("variant", "dtype"), [("block", "float32"), ("full", "float32"), ("full", "bfloat16")])
def test_compiled_memory_grows_linearly_with_depth(variant, dtype, remat):
    def temporary_bytes(blocks):
        shape = {"blocks": blocks, "width": 128, "mlp_width": 128, "remat": remat, "dtype": dtype}
        config = make_config({"variant": variant, "model": shape, "data.context": 16, "train.batch": 64})
        program = make_program(config)
        lowered = jax.jit(program.loss_and_gradient).lower(program.abstract_state.weights, random_batch(config))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    # All deep enough for phase 1, whose buffers are a step in the curve where they first appear.
    small, medium, large = map(temporary_bytes, (4, 8, 16))
    # Linear growth makes the second increment twice the first; a copy per source and site, nearly four times.
    assert large - medium < 2.4 * (medium - small)
