"""The depth loop of plain AttnRes, in groups of sites."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from attnres_jax.nn.stats import Stats
from attnres_jax.residuals import patches
from attnres_jax.residuals.attnres import BlockAttnRes, FullAttnRes
from attnres_jax.residuals.scheme import Hidden, Scheme
from attnres_jax.residuals.stack import Branch, DepthLoop
from attnres_jax.residuals.two_phase import reference
from attnres_jax.residuals.two_phase.formulas import Form, Partial
from attnres_jax.residuals.two_phase.operators import attend, merge

# They are spelt out, since the defaults of the settings may be edited too.
_PAPER = {
    "query": "learned",
    "activation": "softmax",
    "key_norm": True,
    "window": None,
    "heads": 1,
    "split_queries": False,
}
_ANY_VALUE = {"sublayers_per_block", "value_norm", "score_scale", "key_share"}

# Under remat, the arrays with this name are all that a group keeps for the backward pass.
_SOURCE = "depth_source"

# On a TPU, short blocks join into one group up to both of these limits.
_TPU_GROUP_BLOCKS = 3
_TPU_GROUP_SITES = 12

# How many rows move to or from memory, forward and backward together.
_ROWS_PER_READING = 4  # When a source is read.
_ROWS_PER_PRIOR = 5  # When phase 1 hands its result to a site.


def applies_to(scheme: Scheme) -> bool:
    """Tells whether `scheme` is plain AttnRes, with code that nobody has edited or patched."""
    return is_plain(scheme) and not patches.any_in_force() and reference.is_verified(scheme)


def is_plain(scheme: Scheme) -> TypeGuard[BlockAttnRes]:
    """Tells whether `scheme` is a form that the phases compute. An ablation is not, nor is a subclass."""
    if type(scheme) not in (BlockAttnRes, FullAttnRes):
        return False
    return scheme.settings.model_dump(exclude=_ANY_VALUE) == _PAPER


def group_size(sublayers: int, block_size: int, backend: str) -> int:
    """Returns the number of sites G in a group, which is always whole blocks.

    With L sublayers, phase 1 costs about L / G per site and phase 2 about G, so G is near the root of L.
    """
    blocks = max(round(math.sqrt(sublayers) / block_size), 1)
    if backend == "pallas_tpu":
        # For each group, the compiler also copies the history to and from on-chip memory.
        joined_blocks = min(_TPU_GROUP_BLOCKS, _TPU_GROUP_SITES // block_size)
        blocks = max(blocks, joined_blocks)
    return block_size * blocks


def shares_history(sources: int, sites: int) -> bool:
    """Tells whether phase 1 saves memory traffic, for a group of `sites` that all read `sources` sealed sources."""
    with_phase_1 = _ROWS_PER_READING * sources + _ROWS_PER_PRIOR * sites
    without = _ROWS_PER_READING * sources * sites
    return with_phase_1 < without


class TwoPhaseLoop(DepthLoop):
    """A `DepthLoop` for plain AttnRes that uses the scheme's weights, but not its `read` and `write`.

    It passes on one list, the history followed by the carry, because those are just the sources of the next site.
    Sealing moves nothing: a block's first output is appended to the list, and the others are added to its last entry.
    """

    scheme: BlockAttnRes

    def __init__(self, scheme: Scheme, branch: Branch, remat: bool, backend: str) -> None:
        super().__init__(scheme, branch, remat)
        self.backend = backend
        self.form = Form(scheme.shape.eps, scheme.shape.width, self.scheme.key_width, scheme.settings.value_norm)
        outside_key = self.form.width - self.form.key_width
        self.queries = jnp.unstack(jnp.pad(self.scheme.folded_queries(), ((0, 0), (outside_key, 0))))

    def seal(self, index: int, carry: Hidden) -> None:
        """Appends a carry to the history. Scoring it is left to the phases."""
        self.sealed.append(carry)

    def run(self, sites: range, carry: Hidden) -> tuple[Hidden, list[Stats]]:
        """Runs some consecutive sites, group by group. Returns the carry after them, and the stats of each."""
        size = group_size(self.scheme.shape.sublayers, self.scheme.block_size, self.backend)
        sources = [*self.sealed, carry]
        all_stats = []
        last_sublayer = self.scheme.shape.sublayers - 1  # The read-out joins its group, and never has one of its own.
        for _, members in itertools.groupby(sites, key=lambda index: min(index, last_sublayer) // size):
            run_group: Callable[..., Any] = functools.partial(self._group, list(members))
            if self.remat:
                # This keeps one array per site, as PreNorm does, so phase 1 is recomputed too.
                keep_only_sources = jax.checkpoint_policies.save_only_these_names(_SOURCE)
                run_group = jax.checkpoint(run_group, policy=keep_only_sources)
            sources, group_stats = run_group(sources)
            all_stats += group_stats
        self.sealed = sources[:-1]
        return sources[-1], all_stats

    def finish(self, sites: range, carry: Hidden) -> tuple[Hidden, list[Stats]]:
        """Runs the read-out as one more site, so that it can share the last group's phase 1."""
        hidden, stats = self.run(range(sites.start, sites.stop + 1), carry)
        return hidden, stats[:-1]

    def _group(self, sites: list[int], sources: list[Hidden]) -> tuple[list[Hidden], list[Stats]]:
        """Runs one group. Returns the sources of the site after it, and the stats of each of its sites."""
        priors, settled, fresh = self._phase_1(sites, sources)
        all_stats = []
        for index, prior in zip(sites, priors, strict=True):
            run_site: Callable[..., Any] = functools.partial(self._site, index)
            if self.remat:
                run_site = jax.checkpoint(run_site)
            with jax.named_scope(f"sublayer_{index}"):
                fresh, stats = run_site(prior, fresh)
            fresh[-1] = checkpoint_name(fresh[-1], _SOURCE)
            all_stats.append(stats)
        return [*settled, *fresh], all_stats

    def _phase_1(
        self, sites: list[int], sources: list[Hidden]
    ) -> tuple[Sequence[Partial | None], list[Hidden], list[Hidden]]:
        """Returns each site's prior, the settled sources that the priors cover, and the fresh ones left for phase 2."""
        # A pipeline's chunk may begin inside a block, where the last source is a sum that will still grow.
        finished = len(sources) if self.scheme.seals(sites[0]) else len(sources) - 1
        if not shares_history(finished, len(sites)):
            return [None] * len(sites), [], sources
        with jax.named_scope("residual_history"):
            queries = [self.queries[index] for index in sites]
            priors, settled = attend(self.backend, self.form, queries, sources[:finished])
        return priors, settled, sources[finished:]

    def _site(self, index: int, prior: Partial | None, fresh: list[Hidden]) -> tuple[list[Hidden], Stats]:
        """Runs one site. Returns the fresh sources with its output taken in, and its stats."""
        with jax.named_scope("residual_read"):
            x, fresh = self._phase_2(index, prior, fresh)
        if index == self.scheme.shape.sublayers:
            # The read-out takes the place of a last output, so `run` returns it as the carry.
            return [*fresh, x], {}
        output, stats = self.branch(index, x)
        with jax.named_scope("residual_write"):
            if self.scheme.seals(index):
                return [*fresh, output], stats
            return [*fresh[:-1], fresh[-1] + output], stats

    def _phase_2(self, index: int, prior: Partial | None, fresh: list[Hidden]) -> tuple[Hidden, list[Hidden]]:
        """Returns the site's normed input, and the fresh sources as later sites must read them."""
        norm = self.scheme.norms[index]
        # A softmax over one candidate is that candidate. But on a GPU, XLA's norm would pass over it several times.
        if self.backend != "pallas_gpu":
            if prior is None and len(fresh) == 1 and not self.form.value_norm:
                return norm(fresh[0]), fresh
            if prior is not None and not fresh:
                return norm(prior.mix), fresh
        query_and_gain = (self.queries[index], norm.gain[...])
        return merge(self.backend, self.form, query_and_gain, prior, fresh)
