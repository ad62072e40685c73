import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from attnres_jax.layers import head
from attnres_jax.layers.head import Head
from attnres_jax.residuals.tracing import equations
from tests.support.helpers import assert_trees_close


def training_loss(inputs, targets, shares):
    return Head(inputs["weight"]).training_loss(inputs["x"], targets, shares)


def weighted_cross_entropy(inputs, targets, shares):
    return jnp.sum(shares * Head(inputs["weight"]).cross_entropy(inputs["x"], targets))


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("loss", [training_loss, weighted_cross_entropy])
def test_the_chunked_loss_is_the_plain_loss(loss, platform, monkeypatch):
    monkeypatch.setattr(head, "platform", lambda: platform)
    monkeypatch.setattr(head, "tokens_per_chunk", lambda vocab_size: 6)  # Four chunks, with padding.
    random = np.random.default_rng(0)
    inputs = {"weight": random.normal(size=(301, 4)), "x": random.normal(size=(2, 11, 4)) * [[[1]], [[40]]]}
    targets, shares = random.integers(301, size=(2, 11)), random.uniform(size=(2, 11))

    def plain_loss(inputs, log_softmax):
        log_probabilities = log_softmax(inputs["x"] @ inputs["weight"].T, axis=-1)
        return -3 * (shares * log_probabilities[np.arange(2)[:, None], np.arange(11), targets]).sum()

    found, gradient = jax.jit(jax.value_and_grad(lambda inputs: 3 * loss(inputs, targets, shares)))(inputs)

    np.testing.assert_allclose(found, plain_loss(inputs, log_softmax), rtol=1e-6)
    plain_gradient = jax.jit(jax.grad(lambda inputs: plain_loss(inputs, jax.nn.log_softmax)))(inputs)
    assert_trees_close(gradient, plain_gradient, 1e-4)


def large_case(dtype):
    inputs = {
        "weight": jax.ShapeDtypeStruct((163_840, 16), np.float32),
        "x": jax.ShapeDtypeStruct((8, 8192, 16), dtype),
    }
    return inputs, np.zeros((8, 8192), np.int32), np.ones((8, 8192), np.float32)


@pytest.mark.parametrize("loss", [training_loss, weighted_cross_entropy])
def test_the_loss_never_holds_all_logits_of_a_large_vocabulary(loss):
    memory = jax.jit(jax.grad(loss)).lower(*large_case(np.float32)).compile().memory_analysis()
    bytes_of_all_logits = 4 * 8 * 8192 * 163_840
    assert memory.temp_size_in_bytes < 0.25 * bytes_of_all_logits


def test_training_takes_three_matmuls_in_bfloat16_and_sums_the_weights_gradient_in_float32():
    traced = jax.make_jaxpr(jax.grad(training_loss))(*large_case(jnp.bfloat16))
    products = [equation for equation in equations(traced.jaxpr) if equation.primitive.name == "dot_general"]
    assert [[operand.aval.dtype.name for operand in product.invars] for product in products] == [["bfloat16"] * 2] * 3
    assert sorted(product.outvars[0].aval.dtype.name for product in products) == ["bfloat16", "float32", "float32"]
