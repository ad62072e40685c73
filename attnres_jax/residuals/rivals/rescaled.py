"""Three schemes that keep PreNorm's sum, and slow its growth with depth by rescaling a sublayer's input or output."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from attnres_jax.base.settings import Positive, Settings
from attnres_jax.nn.norm import widen
from attnres_jax.residuals.scheme import Entry, Hidden, StackShape
from attnres_jax.residuals.single_state import PreNorm


class Sandwich(PreNorm):
    """PreNorm with a second norm after each sublayer, h + Norm(f(Norm(h))), as in Peri-LN (arXiv 2502.02732)."""

    def __init__(self, shape: StackShape, settings: Settings) -> None:
        super().__init__(shape, settings)
        self.output_norms = shape.norms(shape.sublayers)

    def write(self, index: int, carry: Hidden, output: Hidden, memo: Hidden) -> Hidden:
        """Adds the normed output to the state."""
        return carry + self.output_norms[index](output)


class NormScaling(PreNorm):
    """LayerNorm Scaling (Sun et al., 2025): h + f(Norm(h) / sqrt(l)) in transformer block l, which counts from 1."""

    def mixing_flops(self) -> float:
        """Counts one product per channel and sublayer."""
        return 2.0 * self.shape.sublayers * self.shape.width

    def read(self, index: int, carry: Hidden, sources: Sequence[Entry]) -> tuple[Hidden, Hidden]:
        """Returns the normed state, scaled down at every site but the read-out."""
        normed = self.norms[index](widen(carry))
        if index < self.shape.sublayers:
            block = index // 2 + 1
            normed = normed * block**-0.5
        normed = normed.astype(carry.dtype)
        return normed, normed


class DepthScaledSettings(Settings):
    """The settings of depth-scaled residuals."""

    base_blocks: Positive = 2.0
    """The number of transformer blocks at which the scheme equals PreNorm."""


class DepthScaled(PreNorm):
    """The residual rule of CompleteP (Dey et al., 2025): h + f(Norm(h)) / k, where k is the depth over a base depth."""

    settings_class = DepthScaledSettings
    tunable: ClassVar[Mapping[str, tuple[Any, ...]]] = {"residual.base_blocks": (1.0, 2.0, 4.0, 8.0)}

    def mixing_flops(self) -> float:
        """Counts one product per channel and sublayer."""
        return 2.0 * self.shape.sublayers * self.shape.width

    def write(self, index: int, carry: Hidden, output: Hidden, memo: Hidden) -> Hidden:
        """Adds the scaled output to the state."""
        blocks = self.shape.sublayers / 2
        scale = self.settings.base_blocks / blocks
        return (carry + scale * widen(output)).astype(carry.dtype)
