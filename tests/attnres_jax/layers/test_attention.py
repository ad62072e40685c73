"""The dense attention sublayer, and QK-Clip in both kinds of softmax attention."""

import jax
import numpy as np
import pytest

from attnres_jax.nn.params import bind, parameters
from tests.support import oracle
from tests.support.helpers import (
    KIMI,
    make_config,
    make_model,
    make_program,
    random_batch,
    random_weights,
    train_steps,
)


def test_grouped_query_attention_matches_the_oracle():
    config = make_config({"model": {"heads": 4, "kv_heads": 2, "head_dim": 6, "rope_base": 50.0}})
    layer = make_model(config).sublayers[0]
    weights = random_weights(layer)
    x = np.random.default_rng(0).normal(size=(2, 9, 8))

    output, _ = jax.jit(lambda weights, x: bind(layer, weights)(x))(weights, x)

    expected = oracle.attend(*oracle.grouped_heads(weights, x, config.model)) @ weights["output.weight"]
    np.testing.assert_allclose(output, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "heads_of"),
    [({}, oracle.grouped_heads), ({"model.kv_heads": 1}, oracle.grouped_heads), (KIMI, oracle.latent_heads)],
    ids=["own keys", "shared keys", "latent"],
)
def test_qk_clip_caps_the_offending_head_alone(settings, heads_of):
    config = make_config(settings, {"model.blocks": 1})
    layer = make_model(config).sublayers[0]
    weights = random_weights(layer, np.float32)
    x = np.random.default_rng(0).normal(size=(2, 6, 8)).astype(np.float32)

    def largest_logits(weights):
        query, key, _ = heads_of(weights, x, config.model)
        return oracle.attention_logits(query, key).max((0, 2, 3))

    def updated(weights, x, max_logit):
        bound = bind(layer, weights)
        _, stats = bound(x)
        bound.after_update(stats, max_logit)
        return {path: param[...] for path, param in parameters(bound).items()}

    before = largest_logits(weights)
    cap = float(before.mean())  # Between the two heads.
    both_ways = jax.jit(lambda weights, x: (updated(weights, x, cap), updated(weights, x, None)))
    clipped, unclipped = jax.device_get(both_ways(weights, x))

    np.testing.assert_allclose(largest_logits(clipped), np.minimum(before, cap), rtol=1e-5)
    jax.tree.map(np.testing.assert_array_equal, unclipped, weights)


def test_qk_clip_is_part_of_the_step():
    config = make_config({"model.blocks": 1, "optimizer.qk_clip": 0.01})
    program = make_program(config)
    weights = random_weights(program.model, np.float32)
    query = "sublayers.0.query.weight"
    norm_before = np.linalg.norm(weights[query])

    # At a learning rate of 0, nothing else can move a weight.
    state, _ = train_steps(program, [random_batch(config)], 0.0, weights)

    assert np.linalg.norm(state.weights[query]) < 0.2 * norm_before
