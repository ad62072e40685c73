"""The direct depth loop: a list of sublayers, joined by any residual scheme."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from attnres_jax.nn.stats import Stats
from attnres_jax.residuals.scheme import Carry, Entry, Hidden, Scheme

type Branch = Callable[[int, Hidden], tuple[Hidden, Stats]]


class Site(NamedTuple):
    """What happened at one sublayer."""

    before: Carry
    input: Hidden
    memo: Any
    output: Hidden
    after: Carry


type Observer = Callable[[int, Site], Stats]


class DepthLoop:
    """Owns the history of one pass. `branch(index, x)` runs a sublayer; `observe` adds to its stats."""

    def __init__(self, scheme: Scheme, branch: Branch, remat: bool, observe: Observer | None = None) -> None:
        self.scheme, self.branch, self.remat, self.observe = scheme, branch, remat, observe
        # Lists of separate arrays: a stacked buffer would be saved again at every site.
        self.sealed: list[Carry] = []
        self.history: list[Entry] = []

    def seal(self, index: int, carry: Carry) -> None:
        self.sealed.append(carry)
        with jax.named_scope("residual_seal"):
            self.history.append(self.scheme.seal(index, carry))

    def run(self, sites: range, carry: Carry) -> tuple[Carry, list[Stats]]:
        """The carry after these sublayers, and the stats of each."""
        all_stats = []
        for index in sites:
            carry, stats = self._step(index, carry)
            all_stats.append(stats)
        return carry, all_stats

    def finish(self, sites: range, carry: Carry) -> tuple[Hidden, list[Stats]]:
        """The same for the last sublayers, with the read-out in place of the carry."""
        carry, stats = self.run(sites, carry)
        return self.read_out(carry), stats

    def _step(self, index: int, carry: Carry) -> tuple[Carry, Stats]:
        def site(carry: Carry, sources: list[Entry]) -> tuple[Carry, Stats]:
            with jax.named_scope("residual_read"):
                x, memo = self.scheme.read(index, carry, sources)
            output, stats = self.branch(index, x)
            with jax.named_scope("residual_write"):
                after = self.scheme.write(index, carry, output, memo)
            return after, stats | (self.observe(index, Site(carry, x, memo, output, after)) if self.observe else {})

        with jax.named_scope(f"sublayer_{index}"):
            return (jax.checkpoint(site) if self.remat else site)(carry, self._sources(index, carry))

    def read_out(self, carry: Carry) -> Hidden:
        with jax.named_scope("residual_read_out"):
            return self.scheme.read_out(carry, self._sources(self.scheme.shape.sublayers, carry))

    def _sources(self, index: int, carry: Carry) -> list[Entry]:
        if self.scheme.seals(index):
            self.seal(index, carry)
        return [self.history[position] for position in self.scheme.reads(index, len(self.history))]
