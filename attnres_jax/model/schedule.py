"""The arithmetic of the interleaved pipeline and its cross-stage cache. No JAX.

P ranks run C = PV chunks of the model; chunk c runs on rank c mod P. A rank has seen a microbatch's history
up to its own previous chunk, so with the cache only the entries since then need to be sent.
"""

import dataclasses
import functools
import itertools
from typing import Any


@dataclasses.dataclass(frozen=True)
class Schedule:
    sublayers: int
    sealed_at: tuple[int, ...]  # The sites at which the history grows.
    ranks: int
    virtual_stages: int
    microbatches: int
    cache: bool

    @property
    def chunks(self) -> int:
        return self.ranks * self.virtual_stages

    @property
    def ticks(self) -> int:
        return self.microbatches * self.virtual_stages + self.ranks - 1

    @property
    def bubble(self) -> float:
        """The share of its ticks that a rank idles."""
        return (self.ranks - 1) / self.ticks

    @functools.cached_property
    def sites(self) -> list[range]:
        """The sublayers of each chunk: whole transformer blocks, with any extra ones in the first chunks."""
        each, extra = divmod(self.sublayers // 2, self.chunks)
        ends = itertools.accumulate((2 * (each + (chunk < extra)) for chunk in range(self.chunks)), initial=0)
        return [range(start, end) for start, end in itertools.pairwise(ends)]

    def history_after(self, chunk: int) -> int:
        return 0 if chunk < 0 else sum(site < self.sites[chunk].stop for site in self.sealed_at)

    @property
    def window(self) -> int:
        """History entries sent per tick, beside the carry. Every tick must send the same shape."""
        if not self.cache:
            return self.history_after(self.chunks - 2)
        return max(self.history_after(c) - self.history_after(c + 1 - self.ranks) for c in range(self.chunks - 1))

    def window_start(self, chunk: int) -> int:
        """The first entry that `chunk` sends on."""
        return max(self.history_after(chunk) - self.window, 0)

    @property
    def cached(self) -> int:
        """Entries that a rank keeps per microbatch in flight: those that no longer arrive."""
        return self.window_start(self.chunks - 2)

    def place(self, tick: Any, rank: Any) -> tuple[Any, Any, Any, Any]:
        """Whether the rank works at this tick; then its chunk, microbatch and cache slot. For ints or arrays."""
        u = tick - rank
        is_active = (u >= 0) & (u < self.microbatches * self.virtual_stages)
        chunk = u % self.chunks // self.ranks * self.ranks + rank
        return is_active, chunk, u // self.chunks * self.ranks + u % self.ranks, u % self.ranks
