"""The losses without each sublayer, against the oracle with that sublayer's last matrix set to zero."""

import numpy as np
import pytest

from attnres_jax.diagnostics.inspection import losses_without_each_sublayer
from tests.support import oracle
from tests.support.helpers import make_model, random_batch, random_weights
from tests.support.schemes import config_of


def test_dropping_a_sublayer_is_zeroing_its_output():
    config = config_of("block-odd")
    model = make_model(config)
    weights = random_weights(model, np.float32)
    rows = np.concatenate([random_batch(config, seed) for seed in range(5)])  # One whole pass and a short one.

    loss, dropped = losses_without_each_sublayer(model, weights, rows)

    last_matrices = [f"sublayers.{i}.{'down' if i % 2 else 'output'}.weight" for i in range(6)]
    expected = [oracle.loss(weights | {path: 0 * weights[path]}, rows, config) for path in last_matrices]
    assert loss == pytest.approx(oracle.loss(weights, rows, config), abs=1e-5)
    assert dropped == pytest.approx(expected, abs=1e-5)
