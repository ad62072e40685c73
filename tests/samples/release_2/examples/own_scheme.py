"""A scheme of your own: PreNorm with a learned skip from the embedding. own_scheme.yaml sweeps it."""

from collections.abc import Sequence

from jax import Array

from attnres_jax import Scheme, Settings, StackShape, declare, register_scheme


class SkipSettings(Settings):
    """What a study may set under `residual`."""

    init: float = 0.0
    """The share of the embedding that every site adds at first."""


class EmbeddingSkip(Scheme):
    """Each site reads the residual stream plus its own learned share of the embedding."""

    settings_class = SkipSettings

    def __init__(self, shape: StackShape, settings: SkipSettings) -> None:
        super().__init__(shape, settings)
        sites = shape.sublayers + 1  # The last is the read-out, which feeds the head.
        self.norms = shape.norms(sites)
        self.shares = declare((sites,), settings.init, role="scalar")

    def seals(self, index: int) -> bool:
        """Keeps only the first carry, which is the embedding, in the history."""
        return index == 0

    def read(self, index: int, carry: Array, sources: Sequence[Array]) -> tuple[Array, None]:
        """Returns the sublayer's input. `write` needs no memo."""
        (embedding,) = sources
        mix = carry + self.shares[index] * embedding
        return self.norms[index](mix), None

    def write(self, index: int, carry: Array, output: Array, memo: None) -> Array:
        """Adds the output to the residual stream, as PreNorm does."""
        return carry + output

    def mixing_flops(self) -> float:
        """Counts one multiply-add for each channel and site."""
        return 2.0 * self.shape.width * (self.shape.sublayers + 1)


register_scheme("embedding_skip", EmbeddingSkip)
