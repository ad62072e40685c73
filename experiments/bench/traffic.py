"""The forward memory traffic of the residual path, as the paper gives it and as counted for our TPU kernels.

The unit is one row, a vector of the model's width, that is read or written for one token in one sublayer.
"""

from attnres_jax.base.arithmetic import ceil_div
from attnres_jax.records.files import Record
from attnres_jax.residuals.two_phase.loop import group_size, shares_history

# The paper gives its figures for this shape, and for mHC with 4 streams.
SUBLAYERS = 128
BLOCKS = 8
_ADDITION = 3  # Two rows are read, and one is written.


class Traffic(Record):
    """The rows that one scheme moves for each token and sublayer."""

    paper: float
    """The paper's figure."""

    ours: float | None
    """Our count. It is None for a scheme that has no kernel, whose traffic is up to the compiler."""


def table() -> dict[str, Traffic]:
    """Returns the traffic of each scheme that the paper lists."""
    return {
        "prenorm": Traffic(paper=3, ours=_ADDITION),
        "block": Traffic(paper=5.5, ours=rows_moved(SUBLAYERS, block_size=SUBLAYERS // BLOCKS)),
        "full": Traffic(paper=24, ours=rows_moved(SUBLAYERS, block_size=1)),
        "mhc": Traffic(paper=34, ours=None),
    }


def rows_moved(sublayers: int, block_size: int) -> float:
    """Counts the operands and results of AttnRes's two phases on a TPU, and returns the mean for a sublayer."""
    all_sites = range(sublayers + 1)  # The last one is the read-out.
    sites_per_group = group_size(sublayers, block_size, "pallas_tpu")
    total = 0
    for first in range(0, sublayers, sites_per_group):
        is_last = first + sites_per_group >= sublayers
        sites = all_sites[first : None if is_last else first + sites_per_group]
        history = first // block_size + 1
        settled = 0
        if shares_history(history, len(sites)):
            # Phase 1 reads the history once, and writes a partial result for each site.
            settled = history
            total += history + len(sites)
        for site in sites:
            total += _rows_to_merge(site, block_size, settled)
            is_inside_a_block = site % block_size != 0
            if is_inside_a_block and site < sublayers:
                total += _ADDITION
    return total / sublayers


def _rows_to_merge(site: int, block_size: int, settled: int) -> int:
    """Phase 2 reads the sources that phase 1 has not settled, and its partial result. It writes one row."""
    sources = ceil_div(site, block_size) + 1
    operands = sources - settled
    if settled:
        operands += 1
    if operands == 1:
        return 0  # A lone operand is the mix already.
    return operands + 1
