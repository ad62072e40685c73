import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attnres_jax.layers.kernels.flash import splash
from attnres_jax.layers.kernels.softmax_attention import causal_attention
from tests.support.helpers import assert_trees_close


@pytest.mark.slow
@pytest.mark.parametrize(("kv_heads", "key_size"), [(1, 128), (2, 192)])
def test_the_tpu_kernel_in_interpret_mode_is_the_same_attention(kv_heads, key_size):
    random = np.random.default_rng(0)
    shapes = {"q": (2, key_size), "k": (kv_heads, key_size), "v": (kv_heads, 128)}
    inputs = {name: random.normal(size=(1, 384, *shape)).astype(np.float32) for name, shape in shapes.items()}

    def with_gradient(attention):
        def total(inputs):
            mixed = attention(**inputs)
            return jnp.sin(mixed).sum(), mixed

        gradient, mixed = jax.jit(jax.grad(total, has_aux=True))(inputs)
        return {**gradient, "mixed": mixed}

    kernel = with_gradient(lambda q, k, v: splash(q * key_size**-0.5, k, v, interpret=True))
    plain = with_gradient(lambda q, k, v: causal_attention(q, k, v)[0])
    assert_trees_close(kernel, plain, 1e-4)
