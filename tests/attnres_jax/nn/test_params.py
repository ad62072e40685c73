import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from attnres_jax import declare
from attnres_jax.nn.params import Normal, initial_value, initialize, parameters


def values_of(seed, **params):
    module = initialize(nnx.Dict(params), seed)
    return {path: np.asarray(param[...]) for path, param in parameters(module).items()}


def drawn():
    return declare((2, 3), Normal(1.0), "matrix")


def test_a_weight_depends_on_the_seed_and_its_own_path_alone():
    alone = values_of(0, second=drawn())
    together = values_of(0, first=drawn(), second=drawn())
    reseeded = values_of(1, second=drawn())

    np.testing.assert_array_equal(together["second"], alone["second"])
    assert np.all(together["first"] != together["second"])
    assert np.all(reseeded["second"] != alone["second"])


def test_constants_fill_the_last_axis_and_given_values_stay():
    values = values_of(
        0,
        number=declare((2, 3), 0.5, "scalar"),
        row=declare((2, 3), (1.0, 2.0, 3.0), "scalar"),
        given=nnx.Param(jnp.asarray([7.0])),
    )
    assert values["number"].tolist() == [[0.5, 0.5, 0.5], [0.5, 0.5, 0.5]]
    assert values["row"].tolist() == [[1, 2, 3], [1, 2, 3]]
    assert values["given"].tolist() == [7]


@pytest.mark.parametrize("shape", [(3, 5, 7), (181, 182)], ids=["shares a draw", "has its own"])
def test_a_normal_parameter_holds_what_jax_draws_for_its_shape(shape):
    def plain(key, shape):
        return 0.5 * jax.random.normal(key, shape)

    found, expected = (initial_value("w", declare(shape, init, "matrix"), seed=3) for init in (Normal(0.5), plain))
    np.testing.assert_allclose(found, expected, rtol=1e-6)
