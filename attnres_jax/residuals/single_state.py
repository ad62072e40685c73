"""Schemes whose carry is one hidden state. docs/schemes.md gives their sources and what we assumed."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx

from attnres_jax.base.settings import Positive, Settings
from attnres_jax.nn.linear import Linear
from attnres_jax.nn.norm import widen
from attnres_jax.nn.params import declare
from attnres_jax.residuals.scheme import Entry, Hidden, Scheme, StackShape


class PreNorm(Scheme):
    """h + f(Norm(h))."""

    def __init__(self, shape: StackShape, settings: Settings) -> None:
        super().__init__(shape, settings)
        self.norms = shape.norms(shape.sublayers + 1)

    def read(self, index: int, carry: Hidden, sources: Sequence[Entry]) -> tuple[Hidden, Hidden]:
        normed = self.norms[index](carry)
        return normed, normed

    def write(self, index: int, carry: Hidden, output: Hidden, memo: Hidden) -> Hidden:
        return carry + output


class LayerScaleSettings(Settings):
    init: Positive = 0.1


class LayerScale(PreNorm):
    """h + lambda * f(Norm(h)), with a lambda per channel."""

    settings_class = LayerScaleSettings

    def __init__(self, shape: StackShape, settings: LayerScaleSettings) -> None:
        super().__init__(shape, settings)
        self.scales = declare((shape.sublayers, shape.width), settings.init, "scalar")

    def write(self, index: int, carry: Hidden, output: Hidden, memo: Hidden) -> Hidden:
        return (carry + self.scales[index] * output).astype(carry.dtype)


class Highway(PreNorm):
    """(1 - g) * h + g * f(Norm(h)), with g = sigmoid(Norm(h) W + b)."""

    def __init__(self, shape: StackShape, settings: Settings) -> None:
        super().__init__(shape, settings)
        self.gates = nnx.List(Linear(shape.width, shape.width) for _ in range(shape.sublayers))
        self.biases = declare((shape.sublayers, shape.width), -1.0, "scalar")

    def mixing_flops(self) -> float:
        return 2.0 * self.shape.sublayers * self.shape.width**2

    def write(self, index: int, carry: Hidden, output: Hidden, memo: Hidden) -> Hidden:
        gate = self.gate(index, memo)
        return ((1 - gate) * carry + gate * output).astype(carry.dtype)

    def gate(self, index: int, normed: Hidden) -> Hidden:
        return jax.nn.sigmoid(self.gates[index](normed) + self.biases[index])


class PostNorm(Scheme):
    """Norm(h + f(h)), with no final norm."""

    def __init__(self, shape: StackShape, settings: Settings) -> None:
        super().__init__(shape, settings)
        self.norms = shape.norms(shape.sublayers)
        self.skip_scale = 1.0

    def read(self, index: int, carry: Hidden, sources: Sequence[Entry]) -> tuple[Hidden, None]:
        return carry, None

    def write(self, index: int, carry: Hidden, output: Hidden, memo: None) -> Hidden:
        return self.norms[index](self.skip_scale * widen(carry) + output).astype(carry.dtype)


class DeepNorm(PostNorm):
    """Norm(a h + f(h)), with a = (2 blocks)^(1/4) and branch weights times (8 blocks)^(-1/4)."""

    def __init__(self, shape: StackShape, settings: Settings) -> None:
        super().__init__(shape, settings)
        self.skip_scale = shape.sublayers**0.25

    @classmethod
    def branch_init_scale(cls, shape: StackShape) -> float:
        return (4 * shape.sublayers) ** -0.25


class ReZero(Scheme):
    """h + a f(h), with one a per transformer block, starting at 0. Only the read-out is normed."""

    def __init__(self, shape: StackShape, settings: Settings) -> None:
        super().__init__(shape, settings)
        self.scales = declare(((shape.sublayers + 1) // 2,), 0.0, "scalar")
        self.norms = shape.norms(1)

    def read(self, index: int, carry: Hidden, sources: Sequence[Entry]) -> tuple[Hidden, Any]:
        return self.norms[0](carry) if index == self.shape.sublayers else carry, None

    def write(self, index: int, carry: Hidden, output: Hidden, memo: None) -> Hidden:
        return (carry + self.scales[index // 2] * output).astype(carry.dtype)
