"""AttnRes as its formula reads, where every site stacks and normalises all its sources.

It computes the same model as `block` and `full`, and shows in the benchmarks what their two phases save.
"""

from collections.abc import Sequence
from typing import Any

from attnres_jax.residuals.attnres import BlockAttnRes, FullAttnRes
from attnres_jax.residuals.depth_attention import stacked_depth_attention
from attnres_jax.residuals.registry import register_scheme
from attnres_jax.residuals.scheme import Hidden


class StackedBlock(BlockAttnRes):
    """Block AttnRes that prepares nothing in advance."""

    def seal(self, index: int, carry: Hidden) -> Any:
        """Keeps the block's sum as it is, without its scores."""
        return carry

    def read(self, index: int, carry: Hidden, sources: Sequence[Any]) -> tuple[Hidden, Any]:
        """Attends over the finished blocks and, inside a block, over its sum so far."""
        values = sources if self.seals(index) else [*sources, carry]
        mix = stacked_depth_attention(self.queries[index], values, self.key_gains[index], self.shape.eps)
        return self.norms[index](mix), None


class StackedFull(StackedBlock, FullAttnRes):
    """Full AttnRes that prepares nothing in advance."""

    settings_class = FullAttnRes.settings_class


def register() -> None:
    """Makes the two schemes known as `block_stacked` and `full_stacked`."""
    register_scheme("block_stacked", StackedBlock)
    register_scheme("full_stacked", StackedFull)
