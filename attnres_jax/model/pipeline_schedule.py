"""The arithmetic of the pipeline: who works on what at each moment, and what must be sent. It does not use JAX.

The model's depth is cut into *chunks*, which are dealt out in turn to the *ranks*, the positions along the mesh's
`stage` axis. The batch is cut into *microbatches*. In one *tick*, every rank runs one of its chunks on one microbatch
and sends the result to the next rank. With 2 ranks, 4 chunks (A to D) and 4 microbatches (0 to 3):

    tick      0   1   2   3   4   5   6   7   8
    rank 0    A0  A1  C0  C1  A2  A3  C2  C3  -
    rank 1    -   B0  B1  D0  D1  B2  B3  D2  D3

A chunk needs the scheme's carry, and also its history, the earlier carries that the scheme has sealed. A rank has
already seen a microbatch's history up to its own previous chunk. With the cross-stage cache it keeps those entries,
and only a *window* of the newest ones has to be sent.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

_SUBLAYERS_PER_BLOCK = 2


class Place(NamedTuple):
    """What a rank does at one tick. The fields are Python numbers or arrays, as the tick and the rank were."""

    is_active: Any
    """Whether it has any work. If not, the other fields may be out of range."""

    chunk: Any

    microbatch: Any
    """The microbatch that it runs the chunk on."""

    slot: Any
    """Where its cache keeps that microbatch's history. There are as many slots as ranks."""


@dataclasses.dataclass(frozen=True)
class PipelineSchedule:
    """The interleaved pipeline of one model."""

    sublayers: int

    sealed_at: tuple[int, ...]
    """The sublayers before which the history grows by one entry."""

    ranks: int
    """The size of the mesh's `stage` axis."""

    virtual_stages: int
    """The chunks that each rank holds."""

    microbatches: int
    """The parts of a batch. They are a multiple of the ranks."""

    cache: bool
    """Whether a rank keeps the history that it has seen."""

    @property
    def chunks(self) -> int:
        """The pieces that the depth is cut into. Chunk c runs on rank c mod `ranks`."""
        return self.ranks * self.virtual_stages

    @property
    def busy_ticks(self) -> int:
        """The ticks in which a rank works: one for each of its chunks on each microbatch."""
        return self.microbatches * self.virtual_stages

    @property
    def ticks(self) -> int:
        """The length of a forward pass. Each rank starts one tick after the rank before it."""
        return self.busy_ticks + self.ranks - 1

    @property
    def bubble(self) -> float:
        """The share of the ticks in which a rank idles."""
        return (self.ranks - 1) / self.ticks

    @functools.cached_property
    def sites(self) -> list[range]:
        """The sublayers of each chunk. Chunks hold whole transformer blocks, and the first take any that are over."""
        blocks_each, blocks_over = divmod(self.sublayers // _SUBLAYERS_PER_BLOCK, self.chunks)
        sites = []
        start = 0
        for chunk in range(self.chunks):
            blocks = blocks_each + 1 if chunk < blocks_over else blocks_each
            stop = start + blocks * _SUBLAYERS_PER_BLOCK
            sites.append(range(start, stop))
            start = stop
        return sites

    @property
    def window(self) -> int:
        """The history entries that are sent in a tick, beside the carry.

        Every tick must send the same shape, so this is the most that any chunk has to send.
        """
        return max(self._entries_to_send(chunk) for chunk in range(self.chunks - 1))

    @property
    def cached(self) -> int:
        """The entries that a rank keeps for each microbatch under way: those that drop out of the window."""
        last_sender = self.chunks - 2
        return self.window_start(last_sender)

    def history_after(self, chunk: int) -> int:
        """Returns the length of the history once `chunk` has run. Before the first chunk it is 0."""
        if chunk < 0:
            return 0
        return sum(site < self.sites[chunk].stop for site in self.sealed_at)

    def window_start(self, chunk: int) -> int:
        """Returns the position in the history of the first entry that `chunk` sends on."""
        return max(self.history_after(chunk) - self.window, 0)

    def place(self, tick: Any, rank: Any) -> Place:
        """Returns what a rank does at a tick. Both may be Python integers or traced arrays."""
        own_tick = tick - rank
        is_active = (own_tick >= 0) & (own_tick < self.busy_ticks)

        # Microbatches travel in groups of `ranks`. A rank takes a group through each of its chunks in turn, which
        # makes `chunks` ticks in all, and then starts on the next group.
        virtual_stage = (own_tick % self.chunks) // self.ranks
        chunk = virtual_stage * self.ranks + rank
        first_of_group = (own_tick // self.chunks) * self.ranks
        slot = own_tick % self.ranks
        return Place(is_active, chunk, microbatch=first_of_group + slot, slot=slot)

    def finishing_ticks(self) -> list[int]:
        """Returns, for each microbatch in order, the tick at which the last rank runs the last chunk on it."""
        ticks = []
        for tick in range(self.ticks):
            place = self.place(tick, rank=self.ranks - 1)
            if place.is_active and place.chunk == self.chunks - 1:
                ticks.append(tick)
        return ticks

    def _entries_to_send(self, chunk: int) -> int:
        if not self.cache:
            return self.history_after(chunk)
        receivers_previous_chunk = chunk + 1 - self.ranks
        return self.history_after(chunk) - self.history_after(receivers_previous_chunk)
