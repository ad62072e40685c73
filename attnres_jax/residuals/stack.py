"""The one depth loop: a list of sublayers, joined by any residual scheme."""

import functools
from collections.abc import Callable

import jax
from jaxtyping import Array

from attnres_jax.residuals.scheme import Carry, Entry, Hidden, Scheme

# What a sublayer reports beside its output, such as expert loads.
type Stats = dict[str, Array]
type Branch = Callable[[int, Hidden], tuple[Hidden, Stats]]


def run_depth(scheme: Scheme, branch: Branch, embedding: Hidden, remat: bool) -> tuple[Hidden, list[Stats]]:
    """Runs `branch(index, x)` for every sublayer. Returns the read-out and each sublayer's stats."""

    def site(index: int, carry: Carry, sources: list[Entry]) -> tuple[Carry, Stats]:
        with jax.named_scope("residual_read"):
            x, memo = scheme.read(index, carry, sources)
        output, stats = branch(index, x)
        with jax.named_scope("residual_write"):
            return scheme.write(index, carry, output, memo), stats

    # A list of separate arrays: a stacked buffer would be saved again at every site.
    history: list[Entry] = []

    def sources_at(index: int, carry: Carry) -> list[Entry]:
        if scheme.seals(index):
            with jax.named_scope("residual_seal"):
                history.append(scheme.seal(index, carry))
        return [history[position] for position in scheme.reads(index, len(history))]

    carry, all_stats = scheme.start(embedding), []
    for index in range(scheme.shape.sublayers):
        step = functools.partial(site, index)
        with jax.named_scope(f"sublayer_{index}"):
            carry, stats = (jax.checkpoint(step) if remat else step)(carry, sources_at(index, carry))
        all_stats.append(stats)
    with jax.named_scope("residual_read_out"):
        return scheme.read_out(carry, sources_at(scheme.shape.sublayers, carry)), all_stats
