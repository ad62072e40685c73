import numpy as np
import pytest

from tests.support.helpers import KIMI, counting_batches, initial_weights, make_config, make_program, train_steps


def final_imbalance(balance_rate):
    """Trains a model whose biases start out sending nearly every token to the same two experts."""
    kimi = {"experts": 8, "balance_rate": balance_rate}
    config = make_config(KIMI, {"model.blocks": 2, "model.kimi": kimi, "train.batch": 16})
    program = make_program(config)
    weights = initial_weights(program.model)
    weights["sublayers.3.bias"] = np.float32([0.6, 0.6, 0, 0, 0, 0, 0, 0])

    state, metrics = train_steps(program, counting_batches(config, 150), 1e-3, weights)

    assert metrics[0]["expert_imbalance"] > 3
    np.testing.assert_allclose(state.weights["sublayers.3.bias"].sum(), 1.2, atol=1e-4)
    return np.mean([line["expert_imbalance"] for line in metrics[-20:]])


@pytest.mark.slow
def test_the_bias_evens_out_the_load_in_training():
    assert final_imbalance(balance_rate=0.005) < 1.5
    assert final_imbalance(balance_rate=0.0) > 3
