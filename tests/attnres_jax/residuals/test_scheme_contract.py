"""What every scheme and every ablation must satisfy."""

import functools

import jax
import numpy as np
import pytest

from attnres_jax.nn.params import bind
from attnres_jax.residuals.registry import BUILT_IN
from tests.support import oracle
from tests.support.helpers import (
    KIMI,
    VOCAB,
    assert_trees_close,
    counting_batches,
    in_float64,
    initial_weights,
    make_model,
    make_program,
    random_batch,
    random_weights,
    train_steps,
)
from tests.support.marks import slow_except
from tests.support.schemes import CASES, ON_KIMI_LINEAR, ONE_OF_EACH_KIND, config_of

_QUICK = ["prenorm", "block", "full", "block-odd"]
every_case = pytest.mark.parametrize("case", slow_except(_QUICK, CASES))


def evaluator(config):
    """(weights, batch) -> loss, logits, gradient. One program serves all three, to save compiling."""
    model = make_model(config)

    def loss(weights, batch):
        bound = bind(model, weights)
        hidden, _ = bound.hidden(batch[:, :-1])
        return bound.head.cross_entropy(hidden, batch[:, 1:]).mean(), bound.head(hidden)

    return jax.jit(jax.value_and_grad(loss, has_aux=True))


def check_against_oracle(config):
    weights = random_weights(make_model(config))
    batch = random_batch(config)
    evaluate = evaluator(config)
    (loss, logits), gradient = evaluate(weights, batch)
    np.testing.assert_allclose(logits, oracle.logits(weights, batch[:, :-1], config), rtol=0, atol=1e-10)
    np.testing.assert_allclose(loss, oracle.loss(weights, batch, config), rtol=1e-12)
    oracle.assert_gradient(functools.partial(oracle.loss, batch=batch, config=config), weights, gradient)
    return evaluate, weights, batch, logits


@every_case
def test_matches_the_oracle_is_causal_and_survives_remat(case, x64):
    evaluate, weights, batch, logits = check_against_oracle(in_float64(config_of(case)))

    for position in (1, 4):
        changed = batch.copy()
        changed[0, position:] = (changed[0, position:] + 1) % VOCAB
        (_, other), _ = evaluate(weights, changed)
        np.testing.assert_array_equal(other[0, :position], logits[0, :position])
        np.testing.assert_array_equal(other[1], logits[1])
        assert np.abs(other[0, position] - logits[0, position]).max() > 1e-6

    # The depth loop rematerialises, and sees only a scheme's carry and history.
    if case in (*ONE_OF_EACH_KIND, "block-all"):
        _, expected = evaluate(weights, batch)
        _, with_remat = evaluator(in_float64(config_of(case, {"model.remat": True})))(weights, batch)
        assert_trees_close(with_remat, expected, 1e-10)


@pytest.mark.parametrize("case", CASES)
def test_shares_the_backbone_init_up_to_its_declared_scale(case):
    base = initial_weights(make_model(config_of("prenorm")), seed=3)
    own = initial_weights(make_model(config_of(case)), seed=3)
    scale = (8 * 3) ** -0.25 if case == "deepnorm" else 1.0
    backbone = [path for path in base if not path.startswith("residual.")]
    assert backbone == [path for path in own if not path.startswith("residual.")]
    for path in backbone:
        is_scaled = path.startswith("sublayers.") and path.split(".")[2] not in ("query", "key")
        np.testing.assert_allclose(own[path], base[path] * (scale if is_scaled else 1), rtol=1e-6, err_msg=path)


@pytest.mark.parametrize("case", slow_except(["block"], [*BUILT_IN, "block-all", "full-sigmoid", "full-scalars"]))
def test_learns_in_bfloat16(case):
    config = config_of(case, {"model.dtype": "bfloat16", "model.blocks": 2, "train.batch": 4})
    state, metrics = train_steps(make_program(config), counting_batches(config, 80), lr=0.02)
    assert metrics[0]["loss"] > 2.5
    assert metrics[-1]["loss"] < 0.5
    assert {str(weight.dtype) for weight in state.weights.values()} == {"float32"}


@pytest.mark.parametrize("case", slow_except(["block"], ON_KIMI_LINEAR))
def test_matches_the_oracle_on_kimi_linear(case, x64):
    blocks = ON_KIMI_LINEAR[case]
    check_against_oracle(in_float64(config_of(case, KIMI, {"model.blocks": blocks, "data.context": 11})))
