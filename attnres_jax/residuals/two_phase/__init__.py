"""A faster evaluation of plain AttnRes, which gives the same function as the direct loop.

The sites form groups. In *phase 1*, one pass over the history serves every site of a group. In *phase 2*, each site
merges its result, which it calls its *prior*, with the few sources that came since. See
docs/explanations/attnres.md.

    loop.py       forms the groups, and runs their sites in order
    operators.py  makes the two phases differentiable, and hands them to a back end
    formulas.py   the arithmetic, forward and backward
    reference.py  notices an edit of the direct form, after which none of this is used

Each back end is a file of its name, with a function `run(formula, vectors, rows, form)`. The kernels in pallas_tpu.py
and pallas_gpu.py, which share pallas.py, run the formulas as they stand. xla.py, and one_token.py for decoding,
rearrange them.
"""
