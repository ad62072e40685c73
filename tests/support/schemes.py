"""Every built-in scheme and every ablation of AttnRes, as cases for the tests that must cover them all."""

import os

import jax.numpy as jnp
import numpy as np

from attnres_jax.base.catalogue import RELEASED_SCHEMES
from attnres_jax.nn.params import bind
from attnres_jax.residuals.registry import BUILT_IN
from tests.support.helpers import make_config, make_model, random_weights

ABLATIONS = {
    "block": {"scheme": "block", "sublayers_per_block": 2},
    "block-odd": {"scheme": "block", "sublayers_per_block": 3},
    "block-short-last": {"scheme": "block", "sublayers_per_block": 5},
    "block-single": {"scheme": "block", "sublayers_per_block": 7},
    "block-heads": {"scheme": "block", "sublayers_per_block": 4, "heads": 4},
    "block-no-norm": {"scheme": "block", "sublayers_per_block": 4, "key_norm": False},
    "block-all": {"scheme": "block", "sublayers_per_block": 2, "window": 2, "query": "projected", "heads": 2},
    "full-projected": {"scheme": "full", "query": "projected"},
    "full-scalars": {"scheme": "full", "query": "none"},
    "full-sigmoid": {"scheme": "full", "activation": "sigmoid"},
    "full-no-norm": {"scheme": "full", "key_norm": False},
    "full-window": {"scheme": "full", "window": 2},
}
# The `residual` settings of each case, by its name.
CASES = {name: {"scheme": name} for name in BUILT_IN} | ABLATIONS
NEWER_RIVALS = [name for name in BUILT_IN if name not in RELEASED_SCHEMES]


def with_rivals(rivals, cases):
    """Returns `cases` with only these of the newer rivals, for a test that compiles a whole model for each.

    With the environment variable ATTNRES_EVERY_SCHEME set, it leaves none out.
    """
    if os.environ.get("ATTNRES_EVERY_SCHEME"):
        return list(cases)
    return [case for case in cases if case in rivals or case not in NEWER_RIVALS]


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
