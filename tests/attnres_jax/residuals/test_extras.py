"""A scheme's logged values, loss terms, state, step and random keys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from attnres_jax import Clock, PreNorm, ResidualStack, UserError, declare
from attnres_jax.model.accounting import account
from attnres_jax.nn.params import bind, initialize
from attnres_jax.residuals import extras
from attnres_jax.residuals.dispatch import run_depth
from tests.attnres_jax.residuals.support import DECAY, Busy, declared, registered
from tests.support.helpers import (
    VOCAB,
    assert_trees_close,
    counting_batches,
    initial_weights,
    make_model,
    make_program,
    train_steps,
)
from tests.support.schemes import toy_branch

EMBEDDING = np.random.default_rng(0).normal(size=(2, 3, 8)).astype(np.float32)


def extras_of(scheme, **options):
    _, stats = jax.jit(lambda: run_depth(scheme, toy_branch, EMBEDDING, **options))()
    return jax.device_get(extras.collect(stats))


@pytest.mark.parametrize("remat", [False, True])
def test_every_member_logs_in_the_order_of_depth_and_adds_to_the_loss(remat):
    found = extras_of(initialize(declared(Busy, sublayers=1), seed=0), training=True, remat=remat)

    # Site 0 reads a multiple of the embedding, which the norm undoes.
    output = np.sin(EMBEDDING / np.sqrt(np.mean(EMBEDDING**2, axis=-1, keepdims=True)))
    last = EMBEDDING + output * found.logged["noise"][0]
    first_square, last_square = np.mean(EMBEDDING**2), np.mean(last**2)
    np.testing.assert_allclose(found.logged["square"], [first_square, first_square, last_square], rtol=1e-5)
    np.testing.assert_allclose(found.logged["centre"], [last.mean(axis=(0, 1))], atol=1e-5)
    assert found.loss == pytest.approx(0.75 * first_square + np.mean(output**2) + 2.25 * last_square, rel=1e-5)


def test_outside_training_nothing_is_recorded_and_nothing_is_random():
    assert extras_of(initialize(declared(Busy, sublayers=1), seed=0)) == (None, {})
    with pytest.raises(UserError, match="for training only"):
        initialize(Clock(), seed=0).key(0)


def test_a_key_differs_by_seed_step_and_index():
    def key(seed, step, index):
        clock = initialize(Clock(), seed)
        clock.updates[...] = jnp.float32(step)
        with extras.recording(training=True):
            return tuple(jax.random.key_data(clock.key(index)).tolist())

    assert key(0, 0, 0) == key(0, 0, 0)
    assert len({key(0, 0, 0), key(1, 0, 0), key(0, 1, 0), key(0, 0, 1)}) == 4


class Sows(PreNorm):
    def write(self, index, carry, output, memo):
        self.sow(nnx.Intermediate, "site", jnp.float32(index))
        return carry + output


def test_sow_is_logged():
    scheme = initialize(declared(Sows, sublayers=2), seed=0)
    assert extras_of(scheme, training=True, remat=True).logged["site"].tolist() == [0, 1]
    assert extras_of(scheme, remat=True).logged == {}


@pytest.mark.filterwarnings("ignore:.*Module.sow")
def test_a_residual_stack_leaves_sow_to_flax_and_refuses_what_it_would_drop():
    class AddsLoss(PreNorm):
        def start(self, embedding):
            self.add_loss(embedding)
            return embedding

    sublayers = [nnx.Linear(8, 8, rngs=nnx.Rngs(0))]
    with registered(Sows):
        stack = ResidualStack(sublayers, 8, "under_test")
        stack(EMBEDDING)
        assert stack.residual.site.get_value() == (0,)
    with registered(AddsLoss), pytest.raises(UserError, match="does not compute your loss"):
        ResidualStack(sublayers, 8, "under_test")(EMBEDDING)
    with registered(Busy), pytest.raises(UserError, match="only our training step would update"):
        ResidualStack(sublayers, 8, "under_test")


def scheme_that(in_write=lambda self, output: None, after_update=lambda self: None):
    class Faulty(PreNorm):
        def __init__(self, shape, settings):
            super().__init__(shape, settings)
            self.clock = Clock()
            self.mean = declare((), 0.0, "state")
            self.plain = nnx.BatchStat(np.zeros(()))
            self.calls = 0

        def write(self, index, carry, output, memo):
            in_write(self, output)
            return carry + output

        def after_update(self, logged):
            after_update(self)

    return Faulty


def draw_by_row(self, output):
    jax.random.normal(self.clock.key(0), output.shape)


@pytest.mark.filterwarnings("ignore:.*Module.sow")
@pytest.mark.parametrize(
    ("scheme_class", "message"),
    [
        (scheme_that(lambda self, y: self.mean.set_value(y.mean())), "changes its own 'mean' during a pass"),
        (scheme_that(lambda self, y: self.plain.set_value(y.mean())), "changes its own 'plain' during a pass"),
        (scheme_that(lambda self, y: setattr(self, "calls", self.calls + 1)), "changes its own 'calls'"),
        (scheme_that(lambda self, y: self.norms[0].sow(nnx.Intermediate, "y", y)), "changes its own 'norms.0.y'"),
        (scheme_that(after_update=lambda self: self.plain.set_value(1.0)), "changes 'plain' in after_update"),
        (scheme_that(after_update=lambda self: self.mean.set_value(jnp.ones(2))), "changes 'mean' in after_update"),
        (scheme_that(lambda self, y: self.log("y", y, axis=-1)), "logs 'y' with an entry for each row"),
        (scheme_that(lambda self, y: (self.log("y", y), self.log("y", y, (0, 1)))), r"shapes \(\) and \(8,\)"),
        (scheme_that(draw_by_row), "draws random numbers for each row"),
    ],
)
def test_what_would_be_lost_or_would_depend_on_the_parts_is_refused_when_planning(scheme_class, message):
    layer = {"model.blocks": 1, "train.accumulate": 2}
    with registered(scheme_class, layer) as config, pytest.raises(UserError, match=message):
        account(config, VOCAB)


def test_scratch_attributes_and_draws_by_row_on_a_whole_batch_are_allowed():
    for scheme_class in (scheme_that(lambda self, y: setattr(self, "last", y)), scheme_that(draw_by_row)):
        with registered(scheme_class, {"model.blocks": 1}) as config:
            assert account(config, VOCAB).steps == 10


def test_a_run_too_long_for_a_clock_is_refused():
    with registered(Busy, {"train.steps": 2**24 + 1}) as config, pytest.raises(UserError, match="counts at most"):
        account(config, VOCAB)


def test_a_scheme_may_use_the_new_helpers_names_for_its_own_things():
    class Older(PreNorm):
        def __init__(self, shape, settings):
            super().__init__(shape, settings)
            self.log = declare((), 0.5, "scalar")
            self.step = self.key = self.state = self.clock = 2

        def write(self, index, carry, output, memo):
            return carry + self.log[...] * self.step * output

    found, _ = run_depth(initialize(declared(Older, sublayers=1), 0), toy_branch, EMBEDDING, training=True)
    expected, _ = run_depth(initialize(declared(PreNorm, sublayers=1), 0), toy_branch, EMBEDDING)
    np.testing.assert_allclose(found, expected, atol=1e-6)


TWO_BLOCKS = {"model.blocks": 2, "train.batch": 8}


def two_steps(layer, devices=1):
    with registered(Busy, TWO_BLOCKS, layer) as config:
        state, metrics = train_steps(make_program(config, devices), counting_batches(config, 2), lr=0.01)
    return jax.device_get(state.weights), metrics


@pytest.fixture(scope="module")
def plain_steps():
    return two_steps({})


@pytest.mark.slow
def test_the_term_is_trained_on_but_not_reported_and_state_follows_the_logs(plain_steps):
    weights, metrics = plain_steps
    with registered(Busy, TWO_BLOCKS) as config:
        model = make_model(config)
        batch = counting_batches(config, 2)[0]

        def objective(weights):
            losses, stats = bind(model, weights).losses(batch, training=True)
            return losses.mean() + extras.collect(stats).loss, losses.mean()

        with_gradient = jax.jit(jax.value_and_grad(objective, has_aux=True))
        (total, cross_entropy), grads = jax.device_get(with_gradient(initial_weights(model)))

    assert metrics[0]["loss"] == pytest.approx(cross_entropy, rel=1e-6)
    assert metrics[0]["scheme_loss"] == pytest.approx(total - cross_entropy, rel=1e-5)
    assert not grads["residual.centre"].any()
    assert metrics[0]["grad_norm"] == pytest.approx(np.sqrt(sum(np.sum(g**2) for g in grads.values())), rel=1e-5)

    first, second = (step["scheme/centre"][0] for step in metrics)
    np.testing.assert_allclose(weights["residual.centre"], (1 - DECAY) * (DECAY * first + second), atol=1e-6)
    assert weights["residual.clock.updates"] == 2
    assert len(np.unique([step["scheme/noise"] for step in metrics])) == 2 * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "devices"),
    [
        ({"model.remat": True, "train.accumulate": 2}, 1),
        ({"mesh": {"stage": 2, "data": 2}, "model.remat": True}, 4),
    ],
)
def test_remat_accumulation_and_the_pipeline_change_nothing(plain_steps, layer, devices):
    expected_weights, expected_metrics = plain_steps
    weights, metrics = two_steps(layer, devices)
    for found, expected in zip(jax.tree.leaves(metrics), jax.tree.leaves(expected_metrics), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)
    assert_trees_close(weights, expected_weights, 1e-4)
