import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attnres_jax.config import OptimizerConfig
from attnres_jax.nn.params import declare, parameters
from attnres_jax.training.optimizer import learning_rate, make_optimizer, rule_for
from tests.support.helpers import (
    KIMI,
    assert_trees_close,
    make_config,
    make_model,
    make_program,
    random_batch,
    random_weights,
)

# Parameter -> (optimizer, decay, LR scale) under AdamW, then under Muon.
DECAYED, PLAIN, MUON = ("adamw", 0.1, 1.0), ("adamw", 0.0, 1.0), ("muon", 0.1, 1.0)
TABLE = {
    "embedding": (DECAYED, DECAYED),
    "head.weight": (DECAYED, DECAYED),
    "residual.queries": (("adamw", 0.01, 0.5),) * 2,
    "residual.key_gains": (PLAIN, DECAYED),
    "residual.norms.0.gain": (PLAIN, DECAYED),
    "sublayers.0.query.projection.weight": (DECAYED, MUON),
    "sublayers.0.query.taps": (DECAYED, DECAYED),
    "sublayers.0.log_rate": (PLAIN, PLAIN),
    "sublayers.0.step_bias": (PLAIN, PLAIN),
    "sublayers.1.down.weight": (DECAYED, MUON),
    "sublayers.2.compress.weight": (DECAYED, MUON),
    "sublayers.3.gate": (DECAYED, MUON),
    "sublayers.3.router.weight": (DECAYED, MUON),
    "sublayers.3.bias": ((None, 0.0, 1.0),) * 2,
}


def orthogonalised(matrix):
    x = matrix / (np.linalg.norm(matrix) + 1e-8)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x


def first_update(gradient, weight, optimizer, decay):
    if optimizer is None:
        return np.zeros_like(weight)
    if optimizer == "adamw":
        direction = gradient / (np.abs(gradient) + 1e-8)
    else:
        matrices = gradient.reshape(-1, *gradient.shape[-2:])
        direction = np.reshape([orthogonalised(m) for m in matrices], gradient.shape)
        direction *= 0.2 * max(gradient.shape[-2:]) ** 0.5
    return -(direction + decay * weight)


@pytest.mark.parametrize(("column", "name"), [(0, "adamw"), (1, "muon")])
def test_each_parameter_gets_its_optimizer_decay_and_rate(column, name):
    optimizer = {"name": name, "clip": 1e9, "queries": {"lr_scale": 0.5, "weight_decay": 0.01}}
    config = make_config(KIMI, {"variant": "block", "model.blocks": 2, "optimizer": optimizer})
    model = make_model(config)
    params = {path: param for path, param in parameters(model).items() if path in TABLE}
    assert params.keys() == TABLE.keys()
    for path, param in params.items():
        rule = rule_for(param.role, config)
        assert (rule.optimizer, rule.weight_decay, rule.lr_scale) == TABLE[path][column], path
    weights, grads = ({p: random_weights(model, np.float32, seed)[p] for p in TABLE} for seed in (0, 1))
    transform = make_optimizer(config, params)
    updates, _ = jax.jit(transform.update)(grads, transform.init(weights), weights)
    expected = {path: first_update(np.float64(grads[path]), weights[path], *TABLE[path][column][:2]) for path in TABLE}
    assert_trees_close(updates, expected, 1e-3)


def test_runs_that_differ_in_the_queries_rate_share_a_program_and_each_gets_its_own_rate():
    """Without decay, Adam's first update moves a weight by exactly its rate."""
    steps = set()
    for scale in (0.5, 0.125):
        optimizer = {"weight_decay": 0, "eps": 1e-20, "queries": {"lr_scale": scale}}
        program = make_program(make_config({"variant": "block", "model.blocks": 1, "optimizer": optimizer}))
        weights = random_weights(program.model, np.float32)
        step = program.compiled_steps().train
        steps.add(step)
        state, _ = step(program.initial_state(weights), random_batch(program.config), program.rates(0.01))
        moved = {path: np.abs(state.weights[path] - weight).max() for path, weight in weights.items()}
        assert moved.pop("residual.queries") == pytest.approx(0.01 * scale, rel=1e-3)
        assert moved == pytest.approx(dict.fromkeys(moved, 0.01), rel=1e-3)
    assert len(steps) == 1


def test_muons_second_update_follows_its_nesterov_momentum():
    """The first update cannot show the momentum, as orthogonalising removes its scale."""
    config = make_config({"optimizer": {"name": "muon", "weight_decay": 0.0, "clip": 1e9}})
    transform = make_optimizer(config, {"matrix": declare((4, 6), 0.0, "matrix")})
    weight, first, second = np.random.default_rng(0).normal(size=(3, 4, 6)).astype(np.float32)
    weights = {"matrix": weight}
    update = jax.jit(transform.update)
    _, state = update({"matrix": first}, transform.init(weights), weights)
    updates, _ = update({"matrix": second}, state, weights)

    # Dozat's form of Nesterov momentum, with Adam's correction of the bias.
    beta = 0.95
    momentum = (1 - beta) * (beta * first + second)
    direction = beta * momentum / (1 - beta**3) + (1 - beta) * second / (1 - beta**2)
    assert_trees_close(updates, {"matrix": -0.2 * 6**0.5 * orthogonalised(np.float64(direction))}, 1e-4)


def test_gradients_are_clipped_by_their_global_norm():
    config = make_config({"optimizer": {"clip": 0.5, "b1": 0.0}})
    model = make_model(config)
    weights, transform = (random_weights(model, np.float32), make_optimizer(config, parameters(model)))
    _, state = jax.jit(transform.update)(weights, transform.init(weights), weights)
    moments = [moment for _, moment in optax.tree.get_all_with_path(state, "mu")]
    assert optax.tree.norm(moments) == pytest.approx(0.5, rel=1e-5)


@given(steps=st.integers(20, 10**6), place=st.floats(0, 1))
def test_cosine_matches_optax_at_any_length(steps, place):
    step = max(round(place * steps), 1)
    expected = optax.warmup_cosine_decay_schedule(0, 0.02, round(0.1 * steps), steps, 0.002)(step)
    assert learning_rate(OptimizerConfig(lr=0.02), step, steps) == pytest.approx(float(expected), rel=1e-5, abs=1e-8)


def test_warmup_stable_decay_by_hand():
    config = OptimizerConfig(lr=1.0, schedule="wsd", warmup=0.2, cooldown=0.4, final_lr=0.2)
    rates = [learning_rate(config, step, 10) for step in range(1, 11)]
    assert rates == pytest.approx([0.5, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2])


@given(steps=st.integers(1, 12), warmup=st.floats(0, 0.79), schedule=st.sampled_from(["cosine", "wsd"]))
def test_the_shortest_runs_have_a_rate_at_every_step(steps, warmup, schedule):
    config = OptimizerConfig(lr=1.0, warmup=warmup, schedule=schedule)
    assert all(0 < learning_rate(config, step, steps) <= 1 for step in range(1, steps + 1))
