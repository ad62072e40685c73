"""The depth loop of AttnRes, in groups of sites."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from attnres_jax.nn.stats import Stats
from attnres_jax.residuals.attnres import BlockAttnRes, FullAttnRes
from attnres_jax.residuals.scheme import Hidden, Scheme
from attnres_jax.residuals.stack import Branch, DepthLoop
from attnres_jax.residuals.two_phase.formulas import Partial
from attnres_jax.residuals.two_phase.operators import attend, merge

_SOURCE = "depth_source"
_TPU_GROUP_BLOCKS, _TPU_GROUP_SITES = 3, 12  # Short blocks join up to both limits.


def applies_to(scheme: Scheme) -> bool:
    """The ablations, and subclasses that may read their sources another way, are evaluated directly."""
    changed = scheme.settings.model_dump(exclude_defaults=True, exclude={"sublayers_per_block"})
    return type(scheme) in (BlockAttnRes, FullAttnRes) and not changed


def group_size(sublayers: int, block_size: int, backend: str) -> int:
    """Whole blocks. Phase 1 costs about L / G per site and phase 2 about G, so G is near the root of L."""
    blocks = max(round(math.sqrt(sublayers)) // block_size, 1)
    if backend == "pallas_tpu":  # For each group, the compiler also copies the history to and from on-chip memory.
        blocks = max(blocks, min(_TPU_GROUP_BLOCKS, _TPU_GROUP_SITES // block_size))
    return block_size * blocks


def shares_history(sources: int, sites: int) -> bool:
    """Whether phase 1 saves traffic. A reading of a source moves 4 rows, forward and backward; a partial result, 5."""
    return 4 * sources + 5 * sites < 4 * sources * sites


class TwoPhaseLoop(DepthLoop):
    """Its list of sources is the history followed by the carry, which is just what the next site reads."""

    scheme: BlockAttnRes

    def __init__(self, scheme: Scheme, branch: Branch, remat: bool, backend: str) -> None:
        super().__init__(scheme, branch, remat)
        self.backend = backend
        self.queries = jnp.unstack(self.scheme.queries[...] * self.scheme.key_gains[...])

    def seal(self, index: int, carry: Hidden) -> None:
        self.sealed.append(carry)

    def run(self, sites: range, carry: Hidden) -> tuple[Hidden, list[Stats]]:
        size = group_size(self.scheme.shape.sublayers, self.scheme.block_size, self.backend)
        sources, stats = [*self.sealed, carry], []
        for _, members in itertools.groupby(sites, lambda index: index // size):
            group: Callable[..., Any] = functools.partial(self._group, list(members))
            if self.remat:  # Keeps one array per site, as PreNorm does: phase 1 is recomputed too.
                group = jax.checkpoint(group, policy=jax.checkpoint_policies.save_only_these_names(_SOURCE))
            sources, more = group(sources)
            stats += more
        *self.sealed, carry = sources
        return carry, stats

    def finish(self, sites: range, carry: Hidden) -> tuple[Hidden, list[Stats]]:
        hidden, stats = self.run(range(sites.start, sites.stop + 1), carry)
        return hidden, stats[:-1]

    def _group(self, sites: list[int], sources: list[Hidden]) -> tuple[list[Hidden], list[Stats]]:
        count = len(sources) - (not self.scheme.seals(sites[0]))  # A pipeline's chunk may begin inside a block.
        priors: list[Partial] | list[None] = [None] * len(sites)
        settled: list[Hidden] = []
        fresh, all_stats = sources, []
        if shares_history(count, len(sites)):
            with jax.named_scope("residual_history"):
                queries = [self.queries[index] for index in sites]
                priors, settled = attend(self.backend, self.scheme.shape.eps, queries, sources[:count])
            fresh = sources[count:]
        for index, prior in zip(sites, priors, strict=True):
            site = functools.partial(self._site, index)
            with jax.named_scope(f"sublayer_{index}"):
                fresh, stats = (jax.checkpoint(site) if self.remat else site)(prior, fresh)
            fresh[-1] = checkpoint_name(fresh[-1], _SOURCE)
            all_stats.append(stats)
        return [*settled, *fresh], all_stats

    def _site(self, index: int, prior: Partial | None, fresh: list[Hidden]) -> tuple[list[Hidden], Stats]:
        """The read-out takes the place of a last output."""
        norm = self.scheme.norms[index]
        with jax.named_scope("residual_read"):
            if len(fresh) + (prior is not None) == 1:
                x = norm(fresh[0] if prior is None else prior.mix)
            else:
                x, fresh = merge(self.backend, norm.eps, (self.queries[index], norm.gain[...]), prior, fresh)
        if index == self.scheme.shape.sublayers:
            return [*fresh, x], {}
        output, stats = self.branch(index, x)
        with jax.named_scope("residual_write"):
            return [*fresh, output] if self.scheme.seals(index) else [*fresh[:-1], fresh[-1] + output], stats
