"""Schemes whose carry is one hidden state."""

from collections.abc import Sequence

from attnres_jax.residuals.scheme import Entry, Hidden, Scheme, StackShape
from attnres_jax.settings import Settings


class PreNorm(Scheme):
    """h + f(Norm(h))."""

    def __init__(self, shape: StackShape, settings: Settings) -> None:
        super().__init__(shape, settings)
        self.norms = shape.norms(shape.sublayers + 1)

    def read(self, index: int, carry: Hidden, sources: Sequence[Entry]) -> tuple[Hidden, None]:
        return self.norms[index](carry), None

    def write(self, index: int, carry: Hidden, output: Hidden, memo: None) -> Hidden:
        return carry + output
