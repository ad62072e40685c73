"""Which of a machine's units are taken. A *unit* is what jobs divide: a core, a GPU or a TPU chip."""

import collections
from collections.abc import Collection

# Units that lie side by side, by their numbers. A block starts at a multiple of its length, so small blocks nest in
# large ones, and the chips of a block are neighbours.
type Block = range


class DevicePool:
    """The units of one machine, of which at most `most_jobs` blocks are in use at a time."""

    def __init__(self, units: int, most_jobs: int) -> None:
        self._units = units
        self._most_jobs = most_jobs
        self._blocks: set[Block] = set()
        self._taken: set[int] = set()
        self.programs: dict[Block, set[str]] = collections.defaultdict(set)
        """The programs that have been compiled on each block."""

    @property
    def has_room(self) -> bool:
        """Whether a further job could start, if it were small enough."""
        return len(self._blocks) < self._most_jobs and len(self._taken) < self._units

    def free_block(self, length: int, reserved: Collection[int]) -> Block | None:
        """Returns the first block of this length that is free and has no unit of `reserved`, if there is one."""
        unavailable = self._taken.union(reserved)
        return next((block for block in self._blocks_of(length) if unavailable.isdisjoint(block)), None)

    def emptiest_block(self, length: int) -> Block:
        """Returns the block of this length that has the fewest units in use."""
        return min(self._blocks_of(length), key=lambda block: len(self._taken.intersection(block)))

    def occupy(self, block: Block, program: str) -> None:
        self._blocks.add(block)
        self._taken.update(block)
        self.programs[block].add(program)

    def release(self, block: Block) -> None:
        self._blocks.remove(block)
        self._taken.difference_update(block)

    def _blocks_of(self, length: int) -> list[Block]:
        return [range(first, first + length) for first in range(0, self._units - length + 1, length)]
