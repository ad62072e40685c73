"""The shortcuts of modded-nanogpt (Jordan et al., the records of 6 and 10 November 2024).

Inside a transformer block the residuals are PreNorm's. Before each block, the state h takes in two shortcuts:

    h = h + w * X        the U-net: only in the second half, with X the output of the mirror block in the first half
    h = a * h + b * RMS(e)

The history holds RMS(e), and then the output of each block in the first half.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from attnres_jax.base.arithmetic import ceil_div
from attnres_jax.base.settings import Settings
from attnres_jax.nn.norm import inverse_rms, widen
from attnres_jax.nn.params import declare
from attnres_jax.residuals.scheme import Hidden, Scheme, StackShape


class ShortcutsSettings(Settings):
    """The settings of the shortcuts."""

    unet: bool = True
    """Whether each transformer block of the second half also gets the output of its mirror block in the first."""


class Shortcuts(Scheme):
    """PreNorm with learned shortcuts to each transformer block, from the embedding and from its mirror block.

    References:
        Jordan et al., modded-nanogpt, the records of 6 and 10 November 2024.
    """

    settings_class = ShortcutsSettings
    tunable: ClassVar[Mapping[str, tuple[Any, ...]]] = {"residual.unet": (False, True)}

    def __init__(self, shape: StackShape, settings: ShortcutsSettings) -> None:
        super().__init__(shape, settings)
        self.blocks = ceil_div(shape.sublayers, 2)
        # With an odd number of blocks, the middle one has no mirror.
        self.skip_count = self.blocks // 2 if settings.unet else 0
        self.norms = shape.norms(shape.sublayers + 1)
        self.state_weights = declare((self.blocks,), 1.0, "scalar")
        self.embedding_weights = declare((self.blocks,), 0.0, "scalar")
        if self.skip_count:
            # Weight i belongs to the skip that leaves block i.
            self.skip_weights = declare((self.skip_count,), 1.0, "scalar")

    def mixing_flops(self) -> float:
        """Counts one multiply-add per channel for each of the scalars a, b and w, and one for norming the embedding."""
        return 2.0 * self.shape.width * (2 * self.blocks + self.skip_count + 1)

    def seals(self, index: int) -> bool:
        """Tells whether the carry is the embedding, or the output of a block that a skip leaves."""
        return index % 2 == 0 and index // 2 <= self.skip_count and index < self.shape.sublayers

    def seal(self, index: int, carry: Hidden) -> Hidden:
        """Norms the embedding, and keeps a block's output as it is."""
        if index > 0:
            return carry
        return (carry * inverse_rms(carry, self.shape.eps)).astype(carry.dtype)

    def reads(self, index: int, history_length: int) -> Sequence[int]:
        """Returns the embedding where a block begins, and after it the mirror block's output if there is one."""
        if not self._begins_block(index):
            return []
        mirror = self._mirror(index)
        return [0, 1 + mirror] if mirror < self.skip_count else [0]

    def read(self, index: int, carry: Hidden, sources: Sequence[Hidden]) -> tuple[Hidden, Hidden]:
        """Returns the normed state, and as the memo the state itself, which `write` adds to."""
        state = self._with_shortcuts(index, carry, sources) if self._begins_block(index) else carry
        return self.norms[index](state), state

    def write(self, index: int, carry: Hidden, output: Hidden, memo: Hidden) -> Hidden:
        return memo + output

    def _with_shortcuts(self, index: int, carry: Hidden, sources: Sequence[Hidden]) -> Hidden:
        block = index // 2
        state = widen(carry)
        if len(sources) > 1:
            state = state + self.skip_weights[self._mirror(index)] * sources[1]
        state = self.state_weights[block] * state + self.embedding_weights[block] * sources[0]
        return state.astype(carry.dtype)

    def _begins_block(self, index: int) -> bool:
        return index % 2 == 0 and index < self.shape.sublayers

    def _mirror(self, index: int) -> int:
        """Returns the block that lies as far from the start as this site's block lies from the end."""
        return self.blocks - 1 - index // 2
