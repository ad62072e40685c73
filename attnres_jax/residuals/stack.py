"""The depth loop, which runs a model's sublayers in order and joins them by any residual scheme.

scheme.py defines the words site, carry, history, source and memo.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from attnres_jax.nn.stats import Stats
from attnres_jax.residuals import extras
from attnres_jax.residuals.scheme import Carry, Entry, Hidden, Scheme, SourceWeights, SublayerInput, one_input

# Runs the sublayer of the given index on its input, and returns its output and its stats.
type Branch = Callable[[int, SublayerInput], tuple[Hidden, Stats]]


class Site(NamedTuple):
    """What happened at one sublayer, as an observer is shown it."""

    before: Carry
    """The carry that arrived."""

    input: SublayerInput

    memo: Any
    """What the scheme handed from `read` to `write`. For AttnRes it is the depth weights."""

    output: Hidden

    after: Carry
    """The carry that left."""


# Measures the site of the given index. What it returns joins that sublayer's stats.
type Observer = Callable[[int, Site], Stats]


class DepthLoop:
    """One forward pass through the sublayers. It owns that pass's history, so make a new loop for each pass.

    Args:
        scheme: The residual scheme, with its weights bound.
        branch: Runs one sublayer.
        remat: Whether the backward pass recomputes each site instead of keeping its activations.
        observe: If given, it is called after each sublayer.
        training: Whether this is a training pass. What the scheme logs and adds to the loss then joins the stats.
    """

    def __init__(
        self, scheme: Scheme, branch: Branch, remat: bool, observe: Observer | None = None, training: bool = False
    ) -> None:
        self.scheme = scheme
        self.branch = branch
        self.remat = remat
        self.observe = observe
        self.training = training
        # Both are lists of separate arrays, as a stacked buffer would be saved again at every site.
        self.sealed: list[Carry] = []  # The carries as they were sealed, which a pipeline sends to its next stage.
        self.history: list[Entry] = []  # What the scheme made of each.
        self._between_sites: Stats = {}  # The extras of `start`, `seal` and `read_out`, until a sublayer reports them.

    def start(self, embedding: Hidden) -> Carry:
        with self._recording_between_sites():
            return self.scheme.start(embedding)

    def run(self, sites: range, carry: Carry) -> tuple[Carry, list[Stats]]:
        """Runs some consecutive sublayers. Returns the carry after them, and the stats of each."""
        all_stats = []
        for index in sites:
            with jax.named_scope(f"sublayer_{index}"):
                carry, stats = self._step(index, carry)
            all_stats.append(stats)
        return carry, all_stats

    def finish(self, sites: range, carry: Carry) -> tuple[Hidden, list[Stats]]:
        """Runs the model's last sublayers and the read-out. Returns the head's input, and each sublayer's stats."""
        carry, stats = self.run(sites, carry)
        hidden = self.read_out(carry)
        stats[-1] = extras.join(stats[-1], self._take_extras())
        return hidden, stats

    def read_out(self, carry: Carry) -> Hidden:
        """Returns the head's input, given the carry after the last sublayer."""
        with jax.named_scope("residual_read_out"):
            sources = self._arrive(self.scheme.shape.sublayers, carry)
            with self._recording_between_sites():
                return self.scheme.read_out(carry, sources)

    def seal(self, index: int, carry: Carry) -> None:
        """Appends to the history a carry that arrived at site `index` of another loop, which has its extras."""
        with extras.recording(self.training):
            self._seal(index, carry)

    def sources(self, index: int) -> list[Entry]:
        """Returns the entries that site `index` reads. It must be the latest site that the loop has reached."""
        positions = self.scheme.reads(index, len(self.history))
        return [self.history[position] for position in positions]

    def _arrive(self, index: int, carry: Carry) -> list[Entry]:
        """Seals the carry if this site does so, and returns the site's sources."""
        if self.scheme.seals(index):
            with self._recording_between_sites():
                self._seal(index, carry)
        return self.sources(index)

    def _seal(self, index: int, carry: Carry) -> None:
        self.sealed.append(carry)
        with jax.named_scope("residual_seal"):
            self.history.append(self.scheme.seal(index, carry))

    def _step(self, index: int, carry: Carry) -> tuple[Carry, Stats]:
        """Reads, runs the sublayer, and writes."""

        def site(carry: Carry, sources: list[Entry]) -> tuple[Carry, Stats]:
            with extras.recording(self.training) as recorded:
                with jax.named_scope("residual_read"):
                    x, memo = self.scheme.read(index, carry, sources)
                if index % 2 == 1:
                    x = one_input(x, f"the feed-forward sublayer at site {index}")
                output, stats = self.branch(index, x)
                with jax.named_scope("residual_write"):
                    after = self.scheme.write(index, carry, output, memo)
            stats = stats | recorded
            if self.observe is not None:
                stats = stats | self.observe(index, Site(carry, x, memo, output, after))
            return after, stats

        sources = self._arrive(index, carry)
        run_site = jax.checkpoint(site) if self.remat else site
        after, stats = run_site(carry, sources)
        return after, extras.join(self._take_extras(), stats)

    @contextlib.contextmanager
    def _recording_between_sites(self) -> Iterator[None]:
        with extras.recording(self.training) as recorded:
            yield
        self._between_sites = extras.join(self._between_sites, recorded)

    def _take_extras(self) -> Stats:
        taken = self._between_sites
        self._between_sites = {}
        return taken


def site_weights(scheme: Scheme, branch: Branch, embedding: Hidden) -> list[SourceWeights] | None:
    """Runs the direct loop, and returns what `Scheme.report_weights` says at each site.

    The read-out comes last. It is missing if the scheme overrides `read_out`, which gives no memo, or if the scheme
    reports nothing there. The result is None unless the scheme reports weights at every sublayer.
    """
    reported = []

    def keep(index: int, site: Site) -> Stats:
        reported.append(scheme.report_weights(index, site.memo))
        return {}

    sublayers = scheme.shape.sublayers
    loop = DepthLoop(scheme, branch, remat=False, observe=keep)
    carry, _ = loop.run(range(sublayers), loop.start(embedding))
    by_site = [weights for weights in reported if weights is not None]
    if len(by_site) < sublayers:
        return None

    if type(scheme).read_out is not Scheme.read_out:
        return by_site
    if scheme.seals(sublayers):
        loop.seal(sublayers, carry)
    _, memo = scheme.read(sublayers, carry, loop.sources(sublayers))
    of_read_out = scheme.report_weights(sublayers, memo)
    return by_site if of_read_out is None else [*by_site, of_read_out]
