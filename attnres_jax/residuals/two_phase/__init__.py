"""AttnRes in two phases: a group of sites reads its shared history once, and each site merges what came since.

loop.py schedules the sites. operators.py makes the two phases differentiable and picks a back end: xla.py, tpu.py
or gpu.py. formulas.py holds the arithmetic of one token, forward and backward, which all three run.
"""
