"""Warnings that the costs of two arms were not measured alike. Each is meant to follow the variant's name."""

import pandas as pd

from analysis.sources.names import listing

_TRACED = "traced"


def about_flop_counts(runs: pd.DataFrame) -> list[str]:
    """Says if the mixing over depth was counted from a traced program in some runs, and as declared in others."""
    if "mixing_count" not in runs or "mixing_flops" not in runs:
        return []
    traced = runs[(runs.mixing_count == _TRACED) & (runs.mixing_flops > 0)]
    others = runs[runs.mixing_count != _TRACED]
    if traced.empty or others.empty:
        return []
    share = f"up to {100 * (traced.mixing_flops / traced.flops).max():.2g}% of a run's FLOPs"
    counted_both_ways = [variant for variant in traced.variant.unique() if variant in set(others.variant)]
    if counted_both_ways:
        return [
            f"the FLOPs of mixing are traced in some runs of {listing(counted_both_ways)} ({share}), and in others "
            "as declared, or zero where nothing was. That biases the multiplier. --convention 6nd counts all alike."
        ]
    return [
        f"the FLOPs of mixing are traced for {listing(traced.variant.unique())} ({share}), but for "
        f"{listing(others.variant.unique())} as declared, or zero where nothing was. The two counts can differ. "
        "--convention 6nd leaves both out, and so shows how much that matters."
    ]
