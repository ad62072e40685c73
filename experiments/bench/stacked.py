"""AttnRes as its formula reads: every site stacks and normalises all its sources. A baseline for the benchmarks."""

from collections.abc import Sequence
from typing import Any

from attnres_jax.residuals.attnres import BlockAttnRes, FullAttnRes
from attnres_jax.residuals.depth_attention import stacked_depth_attention
from attnres_jax.residuals.registry import register_scheme
from attnres_jax.residuals.scheme import Hidden


class StackedBlock(BlockAttnRes):
    def seal(self, index: int, carry: Hidden) -> Any:
        return carry

    def read(self, index: int, carry: Hidden, sources: Sequence[Any]) -> tuple[Hidden, Any]:
        values = sources if self.seals(index) else [*sources, carry]
        mix = stacked_depth_attention(self.queries[index], values, self.key_gains[index], self.shape.eps)
        return self.norms[index](mix), None


class StackedFull(StackedBlock, FullAttnRes):
    settings_class = FullAttnRes.settings_class


def register() -> None:
    register_scheme("block_stacked", StackedBlock)
    register_scheme("full_stacked", StackedFull)
