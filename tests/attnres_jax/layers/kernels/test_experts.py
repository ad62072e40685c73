import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnres_jax.layers.kernels.experts import FORMS, ExpertWeights, pair, tiled
from tests.support import oracle

ROWS = 300
# Cuts at either end give experts with no rows, and experts with all of them. Those after the last are another device's.
CUT = st.integers(0, ROWS) | st.sampled_from([0, 128, ROWS])
COMPILED = {name: jax.jit(form) for name, form in FORMS.items()}


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=25)
@given(cuts=st.lists(CUT, min_size=4, max_size=4))
def test_grouped_experts_equal_a_loop_whatever_the_loads(form, cuts):
    loads = np.diff([0, *sorted(cuts)]).astype(np.int32)
    random = np.random.default_rng(0)
    rows, shares = random.normal(size=(ROWS, 5)), random.uniform(size=(ROWS, 1))
    gate, up = random.normal(size=(2, 4, 5, 3))
    down = random.normal(size=(4, 3, 5))

    found = COMPILED[form](rows, shares, loads, ExpertWeights(gate, up, down))

    expected = np.zeros_like(rows)
    for row, expert in enumerate(np.repeat(range(4), loads)):
        expected[row] = shares[row] * oracle.swiglu(rows[row], gate[expert], up[expert], down[expert])
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_has_the_plain_gradients_at_sizes_that_fill_no_block(form):
    assert pair(form, 200, 136, "float32").error() < 1e-4


@pytest.mark.parametrize("experts", [8, 256])
def test_the_work_follows_the_rows_and_not_the_number_of_experts(experts):
    rows = jax.ShapeDtypeStruct((16384, 256), jnp.float32)
    shares = jax.ShapeDtypeStruct((16384, 1), jnp.float32)
    loads = jax.ShapeDtypeStruct((experts,), jnp.int32)
    matrices = jax.ShapeDtypeStruct((experts, 256, 256), jnp.float32)

    lowered = jax.jit(tiled).lower(rows, shares, loads, ExpertWeights(matrices, matrices, matrices))

    needed = 16384 * 3 * 2 * 256 * 256
    assert needed <= lowered.cost_analysis()["flops"] < 1.3 * needed
