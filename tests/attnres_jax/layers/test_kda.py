import numpy as np

from attnres_jax.nn.params import initial_value
from tests.support import oracle
from tests.support.helpers import KIMI, make_config, make_model


def test_the_decay_starts_in_the_published_ranges():
    layer = make_model(make_config(KIMI, {"model.heads": 64})).sublayers[0]
    rate = np.exp(initial_value("log_rate", layer.log_rate, seed=0))
    step = oracle.softplus(initial_value("step_bias", layer.step_bias, seed=0))
    assert 1 <= rate.min() < 3 and 14 < rate.max() <= 16
    assert 0.001 <= step.min() < 0.0015 and 0.07 < step.max() <= 0.1
