"""Comparing each variant with the baseline: paired gaps, the compute multiplier and the verdict."""
