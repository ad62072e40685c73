"""AttnRes in two phases: a group of sites reads its shared history once, and each site merges what came since.

loop.py schedules the sites. operators.py makes the two phases differentiable and picks a back end: xla.py, tpu.py,
gpu.py, or one_token.py for decoding. formulas.py holds the arithmetic, forward and backward. The kernels run it as
it stands, and the other two rearrange it.
"""
