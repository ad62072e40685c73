"""A scheme of your own: PreNorm with a learned skip from the embedding. own_scheme.yaml sweeps it."""

from collections.abc import Sequence
from typing import Any

from jax import Array

from attnres_jax import Scheme, Settings, declare, register_scheme


class SkipSettings(Settings):
    init: float = 0.0  # A study sets it as residual.init.


class EmbeddingSkip(Scheme):
    settings_class = SkipSettings

    def __init__(self, shape: Any, settings: SkipSettings) -> None:
        super().__init__(shape, settings)
        self.norms = shape.norms(shape.sublayers + 1)  # The last is the read-out's.
        self.shares = declare((shape.sublayers + 1,), settings.init, role="scalar")

    def seals(self, index: int) -> bool:
        return index == 0  # The first carry is the embedding, so that is all the history holds.

    def read(self, index: int, carry: Array, sources: Sequence[Array]) -> tuple[Array, None]:
        return self.norms[index](carry + self.shares[index] * sources[0]), None

    def write(self, index: int, carry: Array, output: Array, memo: None) -> Array:
        return carry + output

    def mixing_flops(self) -> float:
        return 2.0 * self.shape.width * (self.shape.sublayers + 1)


register_scheme("embedding_skip", EmbeddingSkip)
