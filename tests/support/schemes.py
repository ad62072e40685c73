"""Every built-in scheme and every ablation of AttnRes, as cases for the tests that must cover them all."""

import jax.numpy as jnp
import numpy as np

from attnres_jax.nn.params import bind
from attnres_jax.residuals.registry import BUILT_IN
from tests.support.helpers import make_config, make_model, random_weights

INKLING_2 = {"value_norm": True, "score_scale": True, "split_queries": [False, True]}
ABLATIONS = {
    "block": {"scheme": "block", "sublayers_per_block": 2},
    "block-odd": {"scheme": "block", "sublayers_per_block": 3},
    "block-short-last": {"scheme": "block", "sublayers_per_block": 5},
    "block-single": {"scheme": "block", "sublayers_per_block": 7},
    "block-heads": {"scheme": "block", "sublayers_per_block": 4, "heads": 4},
    "block-no-norm": {"scheme": "block", "sublayers_per_block": 4, "key_norm": False},
    "block-all": {"scheme": "block", "sublayers_per_block": 2, "window": 2, "query": "projected", "heads": 2},
    "block-inkling": {"scheme": "block", "sublayers_per_block": 4, **INKLING_2},
    "block-sliced": {"scheme": "block", "sublayers_per_block": 3, "key_share": 0.25, "score_scale": 0.7},
    "full-normed-values": {"scheme": "full", "value_norm": True, "key_share": 0.5},
    "full-projected": {"scheme": "full", "query": "projected"},
    "full-scalars": {"scheme": "full", "query": "none"},
    "full-sigmoid": {"scheme": "full", "activation": "sigmoid"},
    "full-no-norm": {"scheme": "full", "key_norm": False},
    "full-window": {"scheme": "full", "window": 2},
}
# The `residual` settings of each case, by its name.
CASES = {name: {"scheme": name} for name in BUILT_IN} | ABLATIONS
# Decoding and the pipeline see only a scheme's carry and history. These have every kind of both.
WITH_HISTORY = ["block", "full", "denseformer", "muddformer", "shortcuts", "delta"]
ONE_OF_EACH_KIND = ["prenorm", "postnorm", "mhc", "gated_residual", "mrla", *WITH_HISTORY]
# Kimi Linear is slow to compile, so it gets one scheme for each way of feeding its sublayers, with the blocks that this
# takes: one state, the two-phase loop, several streams, and three inputs, which KDA gets only from the second block on.
ON_KIMI_LINEAR = {"prenorm": 2, "block": 2, "mhc_lite": 2, "muddformer": 3}


def config_of(case, *layers):
    """Returns the config of a small model with this case's scheme, and with `layers` of settings on top."""
    return make_config({"residual": CASES[case]}, *layers)


def random_scheme(config, dtype=np.float64):
    """Returns the config's scheme without a backbone, bound to random weights."""
    scheme = make_model(config).residual
    return bind(scheme, random_weights(scheme, dtype))


def toy_branch(index, x):
    """Stands in for the sublayers where only the scheme is under test, as it takes next to no time to compile."""
    return jnp.sin(_one_input(x) + index), {}


def numpy_toy_branch(index, x):
    """The same sublayers, as the oracle takes them."""
    return np.sin(_one_input(x) + index)


def _one_input(x):
    """Joins separate inputs for the query, the key and the value in such a way that swapping any two shows."""
    if not isinstance(x, tuple):
        return x
    query, key, value = x
    return (query + 2 * key + 4 * value) / 7
