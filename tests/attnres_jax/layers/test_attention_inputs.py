"""Different inputs for the query, the key and the value, in each kind of attention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attnres_jax import AttentionInputs
from attnres_jax.layers.sublayer import Span
from attnres_jax.nn.params import bind
from tests.support import oracle
from tests.support.helpers import KIMI, make_config, make_model, random_weights


@pytest.mark.parametrize(
    ("backbone", "site"),
    [({}, 0), pytest.param(KIMI, 0, marks=pytest.mark.slow), (KIMI, 4)],
    ids=["dense", "kda", "mla"],
)
def test_three_inputs_match_the_oracle_in_a_full_pass_and_in_decoding(backbone, site):
    config = make_config(backbone)
    model = make_model(config)
    weights = random_weights(model, np.float32)
    ways = np.random.default_rng(0).normal(size=(3, 2, 4, 8)).astype(np.float32)

    @jax.jit
    def whole_and_decoded(weights):
        sublayer = bind(model, weights).sublayers[site]
        whole, _ = sublayer(AttentionInputs(*ways))
        cache = sublayer.new_split_cache(2, 4, jnp.float32)
        no_padding = jnp.zeros(2, jnp.int32)
        first, cache = sublayer.decode(AttentionInputs(*ways[:, :, :3]), cache, Span(jnp.int32(0), no_padding))
        last, _ = sublayer.decode(AttentionInputs(*ways[:, :, 3:]), cache, Span(jnp.int32(3), no_padding))
        return whole, jnp.concatenate([first, last], axis=1)

    expected = oracle.sublayer(weights, site, tuple(np.float64(ways)), config.model)
    for found in whole_and_decoded(weights):
        np.testing.assert_allclose(found, expected, atol=1e-4)
