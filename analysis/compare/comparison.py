"""One variant against the baseline: its gaps in loss, and its multipliers in FLOPs and in seconds."""

import dataclasses
import math

import numpy as np
import pandas as pd

from analysis.compare.multiplier import Multiplier, estimate_multiplier
from analysis.compare.pairs import VariantRuns, estimate_gaps, pair_up
from analysis.compare.record import Outlier
from analysis.compare.verdict import NO_BIAS, Bias, corrected, decide_on_loss
from analysis.compare.wall_clock import Untimed
from analysis.fits.base import count_distinct, last_checkpoints
from analysis.sources.differences import Difference

_GAP_COLUMNS = [
    *("value", "low", "high", "error", "pairs", "flops", "loss", "baseline_loss", "verdict"),
    *("corrected_low", "corrected_high"),
]


@dataclasses.dataclass(repr=False)
class Comparison:
    """All that was found about one variant."""

    gaps: pd.DataFrame
    """A row for each shared size. `GapRecord` in record.py explains the columns."""

    flops: Multiplier | None = None
    """The multiplier in FLOPs, if the sizes allow one."""

    seconds: Multiplier | None = None
    """The multiplier in the seconds of training, if those can be compared."""

    untimed: Untimed | None = None
    """Why the two variants' seconds cannot be compared, if they cannot."""

    bias: Bias = NO_BIAS
    """What flatters either variant or holds it back. Every verdict here allows for that."""

    no_law: str | None = None
    """A clause that says why there is no multiplier."""

    lost_pairs: int = 0
    """The number of pairs of which a run has no usable loss."""

    differences: list[Difference] = dataclasses.field(default_factory=list)
    """The settings besides the scheme in which the variants differ."""

    outliers: list[Outlier] = dataclasses.field(default_factory=list)
    """The runs of either variant that stand out. Everything above includes them."""

    without_outliers: "Comparison | None" = None
    """The same comparison without those runs, if there are any."""


def comparable_runs(baseline: pd.DataFrame, variant: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Keeps one row of each training run: its last checkpoint that the other variant has too, or else its very last."""
    return _last_shared_checkpoints(baseline, variant), _last_shared_checkpoints(variant, baseline)


def _last_shared_checkpoints(runs: pd.DataFrame, other: pd.DataFrame) -> pd.DataFrame:
    if runs.run.is_unique:
        return runs
    is_shared = runs.cell.isin(other.cell)
    run_has_a_shared_one = is_shared.groupby(runs.run).transform("any")
    return last_checkpoints(runs[is_shared | ~run_has_a_shared_one])


def paired_gaps(
    baseline: pd.DataFrame,
    variant: pd.DataFrame,
    comparisons: int,
    axis: str,
    bias: Bias = NO_BIAS,
    higher_is_better: bool = False,
) -> pd.DataFrame:
    """Returns the variant's loss minus the baseline's at each shared size, on the seeds that both have.

    Args:
        baseline: The baseline's runs.
        variant: The variant's runs.
        comparisons: The number of variants that verdicts are corrected for.
        axis: The column along which the sizes lie, and along which their noise may change.
        bias: What flatters either or holds it back.
        higher_is_better: Whether the column of the loss holds a score of which more is better.
    """
    sizes = pair_up(VariantRuns.of(baseline, "flops"), VariantRuns.of(variant, "flops"))
    gaps = estimate_gaps(pair_up(VariantRuns.of(baseline, axis), VariantRuns.of(variant, axis)))
    rows = []
    for size, gap in zip(sizes, gaps, strict=True):
        for_all_variants = corrected(gap.estimate, gap.dof, comparisons)
        row = {
            **gap.estimate._asdict(),
            "pairs": min(len(size.baseline.loss), len(size.variant.loss)),
            "flops": math.exp(size.baseline.log_cost.mean()),
            "loss": size.variant.loss.mean(),
            "baseline_loss": size.baseline.loss.mean(),
            "verdict": bias.allow(decide_on_loss(gap.estimate, gap.dof, comparisons, higher_is_better)),
            "corrected_low": for_all_variants.low,
            "corrected_high": for_all_variants.high,
        }
        rows.append(row)
    return pd.DataFrame(rows, index=pd.Index([size.name for size in sizes], name="cell"), columns=_GAP_COLUMNS)


def multiplier_in(
    cost: str, baseline: pd.DataFrame, variant: pd.DataFrame, comparisons: int, bias: Bias = NO_BIAS
) -> Multiplier | None:
    """Returns the multiplier in the column `cost`, from the runs that have one. None if those are too few."""
    if cost not in baseline:
        return None
    baseline_runs = VariantRuns.of(baseline[baseline[cost] > 0], cost)
    variant_runs = VariantRuns.of(variant[variant[cost] > 0], cost)
    multiplier = estimate_multiplier(baseline_runs, variant_runs, comparisons, _grid(baseline, variant))
    return multiplier and dataclasses.replace(multiplier, bias=bias)


def _grid(baseline: pd.DataFrame, variant: pd.DataFrame) -> dict[str, float] | None:
    """Returns each shared cell's log tokens per parameter, if several models were each trained to several lengths."""
    shared = baseline[baseline.cell.isin(variant.cell)].reindex(columns=["cell", "params", "tokens"])
    cells = shared.groupby("cell").mean().astype(float)
    if not (cells > 0).all(axis=None) or not 2 <= count_distinct(cells.params) <= len(cells) / 2:
        return None
    return np.log(cells.tokens / cells.params).to_dict()
