import jax
import numpy as np
from scipy.special import log_softmax

from attnres_jax.layers.head import Head
from attnres_jax.nn.params import bind
from tests.support.helpers import assert_trees_close


def summed_loss(head, inputs, targets):
    return bind(head, inputs).cross_entropy(inputs["x"], targets).sum()


def test_the_chunked_loss_is_the_plain_loss():
    vocab = 20_001
    head = Head(4, vocab)
    random = np.random.default_rng(0)
    inputs = {
        "weight": random.normal(size=(vocab, 4)).astype(np.float32),
        "x": random.normal(size=(1, 5, 4)).astype(np.float32),
    }
    # The ends of the vocabulary, and words at the borders of its three chunks.
    targets = np.array([[0, 6783, 6784, 13_568, 20_000]])

    def plain_loss(inputs, log_softmax):
        log_probabilities = log_softmax(inputs["x"] @ inputs["weight"].T, axis=-1)
        return -log_probabilities[0, np.arange(5), targets[0]].sum()

    loss, gradient = jax.jit(jax.value_and_grad(lambda inputs: summed_loss(head, inputs, targets)))(inputs)

    np.testing.assert_allclose(loss, plain_loss(jax.tree.map(np.float64, inputs), log_softmax), rtol=1e-6)
    plain_gradient = jax.jit(jax.grad(lambda inputs: plain_loss(inputs, jax.nn.log_softmax)))(inputs)
    assert_trees_close(gradient, plain_gradient, 1e-5)


def test_the_loss_never_holds_all_logits_of_a_large_vocabulary():
    vocab = 163_840
    head = Head(16, vocab)
    targets = np.zeros((2, 1024), np.int32)
    inputs = {
        "weight": jax.ShapeDtypeStruct((vocab, 16), np.float32),
        "x": jax.ShapeDtypeStruct((*targets.shape, 16), np.float32),
    }

    gradient = jax.jit(jax.grad(lambda inputs, targets: summed_loss(head, inputs, targets)))
    memory = gradient.lower(inputs, targets).compile().memory_analysis()

    bytes_of_all_logits = 4 * targets.size * vocab
    assert memory.temp_size_in_bytes < 0.25 * bytes_of_all_logits
