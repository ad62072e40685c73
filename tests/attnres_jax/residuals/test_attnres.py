"""What is particular to AttnRes: how it starts, which sources each site sees, and its memory."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attnres_jax.nn.params import bind
from attnres_jax.residuals.attnres import BlockAttnRes, BlockSettings
from attnres_jax.residuals.dispatch import run_depth
from attnres_jax.residuals.scheme import StackShape
from tests.support import oracle
from tests.support.helpers import initial_weights, make_config, make_model, make_program, random_batch, random_weights
from tests.support.marks import slow


def logits_of(config, weights):
    model = make_model(config)
    return np.asarray(jax.jit(lambda w, tokens: bind(model, w)(tokens))(weights, random_batch(config)[:, :-1]))


@pytest.fixture(scope="module")
def prenorms_first_logits():
    config = make_config({"variant": "prenorm", "model.norm_eps": 1e-12})
    return logits_of(config, initial_weights(make_model(config)))


@pytest.mark.parametrize("variant", ["block", "full"])
def test_starts_with_zero_queries_and_prenorms_logits(variant, prenorms_first_logits):
    config = make_config({"variant": variant, "model.norm_eps": 1e-12})
    weights = make_program(config).initial_weights()
    assert not np.any(weights["residual.queries"])
    np.testing.assert_allclose(logits_of(config, weights), prenorms_first_logits, atol=2e-5)


def test_block_of_one_is_full_and_block_of_two_is_not():
    full = make_config({"variant": "full"})
    weights = random_weights(make_model(full), np.float32)
    one, two = (make_config({"variant": "block", "residual.sublayers_per_block": size}) for size in (1, 2))
    full_logits = logits_of(full, weights)
    np.testing.assert_array_equal(logits_of(one, weights), full_logits)
    assert np.abs(logits_of(two, weights) - full_logits).max() > 0.1


@pytest.mark.parametrize(("blocks", "size"), [(12, 5), slow(13, 3), slow(14, 4), slow(16, 4), slow(17, 7)])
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
@pytest.mark.parametrize(
    ("variant", "dtype", "remat"), [("block", "float32", True), ("full", "float32", False), ("full", "bfloat16", True)]
)
def test_compiled_memory_grows_linearly_with_depth(variant, dtype, remat, toy_sublayers):
    def temporary_bytes(blocks):
        shape = {"blocks": blocks, "width": 128, "mlp_width": 128, "remat": remat, "dtype": dtype}
        config = make_config({"variant": variant, "model": shape, "data.context": 16, "train.batch": 64})
        program = make_program(config)
        lowered = jax.jit(program.loss_and_gradient).lower(program.abstract_state.weights, random_batch(config))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    # The sites of a group move the curve in steps, so the depths lie far apart. Both are deep enough for phase 1.
    shallow, deep = map(temporary_bytes, (4, 16))
    # Linear growth takes about 4 times as much, and a copy for each source and site over 10 times.
    assert deep < 1.2 * 4 * shallow
