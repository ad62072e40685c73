"""A mixer of your own: each token reads a decaying sum of its document. Check it: attnres check THIS_FILE"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from attnres_jax import Linear, Settings, Sublayer, SublayerShape, register_sublayer


class PoolingSettings(Settings):
    decay: float = 0.5
    """How much a token counts beside the one after it."""


class Pooling(Sublayer):
    settings_class = PoolingSettings
    mixes_tokens = True

    def __init__(self, shape: SublayerShape, settings: PoolingSettings) -> None:
        super().__init__(shape, settings)
        self.value = Linear(shape.width, shape.width, scale=shape.init_scale)
        self.output = Linear(shape.width, shape.width, axes=("hidden", "width"), scale=shape.init_scale)

    def __call__(self, x: Array, documents: Array | None = None) -> tuple[Array, dict[str, Array]]:
        places = jnp.arange(x.shape[1])
        distance = places[:, None] - places
        weights = jnp.where(distance >= 0, self.settings.decay ** jnp.abs(distance), 0)
        if documents is not None:
            weights = weights * (documents[:, :, None] == documents[:, None, :])
        return self.output(weights.astype(x.dtype) @ self.value(x)), {}

    # These two are needed only to generate. The cache is the sum so far.

    def new_cache(self, batch: int, slots: int, dtype: DTypeLike) -> Array:
        return jnp.zeros((batch, self.shape.width), dtype)

    def decode(self, x: Array, cache: Array, span: object) -> tuple[Array, Array]:
        def add(total: Array, value: Array) -> tuple[Array, Array]:
            total = self.settings.decay * total + value
            return total, total

        cache, sums = jax.lax.scan(add, cache, self.value(x).swapaxes(0, 1))
        return self.output(sums.swapaxes(0, 1)), cache


register_sublayer("pooling", Pooling)
