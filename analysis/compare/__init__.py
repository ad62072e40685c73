"""Comparing each variant with the baseline. docs/explanations/statistics.md explains the method.

pairs.py           which runs are set against which, and the gap in loss at each size
baseline_curve.py  how a difference in loss becomes one in compute
matched.py         the multiplier for variants that share their sizes; unmatched.py for those that do not
verdict.py         better, worse, curves cross, inconclusive or unstable
wall_clock.py      whether two variants' seconds can be compared
multiplier.py      all of that for one variant and one kind of cost
comparison.py      one variant against the baseline; outliers.py finds the runs that stand out
horizons.py        the same at each of a study's horizons, and the trend over them; depths.py along the depth
trial_summary.py   what the trials cost and showed; alternatives.py compares again at the values next to the chosen
detection.py       what a planned study could detect
assemble.py        every variant, giving the `Findings` of findings.py; record.py has the types that fit.json stores
"""
