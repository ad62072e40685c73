"""The magnitudes by sublayer that a run logs, against the oracle's activations."""

import jax
import numpy as np
import pytest
from scipy import stats

from tests.support import oracle
from tests.support.helpers import make_program, random_batch, random_weights
from tests.support.schemes import config_of


@pytest.mark.slow
def test_the_magnitudes_logged_in_training(monkeypatch):
    config = config_of("block-odd")
    program = make_program(config)
    weights = random_weights(program.model, np.float32)
    batch = random_batch(config)
    weights["residual.queries"] *= 0
    outputs = []
    sublayer = oracle.sublayer

    def recording_sublayer(*arguments):
        outputs.append(sublayer(*arguments))
        return outputs[-1]

    monkeypatch.setattr(oracle, "sublayer", recording_sublayer)
    oracle.loss(weights, batch, config)
    _, found = program.lower_eval_step().compile()(weights, batch, np.ones(2, bool))
    partial_sums = [sum(outputs[i - i % 3 : i + 1]) for i in range(6)]
    for key, arrays in (("output_rms", outputs), ("hidden_rms", partial_sums)):
        assert found[key] == pytest.approx([np.sqrt(np.mean(x**2)) for x in arrays], rel=1e-4)
    assert found["depth_entropy"] == pytest.approx([stats.entropy(np.ones(n)) for n in (1, 2, 2, 2, 3, 3)], abs=1e-6)

    gradient = jax.jit(program.loss_and_gradient)(weights, batch)[1]
    _, metrics = jax.jit(program.train_step)(program.initial_state(weights), batch, 0.0)
    norms = [np.sqrt(sum(np.sum(g**2) for g in oracle.under(gradient, f"sublayers.{i}.").values())) for i in range(6)]
    assert metrics["sublayer_grad_norm"] == pytest.approx(norms, rel=1e-4)
