"""Residual schemes: the rules by which a model's sublayers read and extend the hidden state.

Read the files in this order:

    scheme.py           the interface that every scheme implements
    stack.py            the depth loop, which runs the sublayers under any scheme
    depth_attention.py  the softmax over depth, beside the paper's formula
    attnres.py          Attention Residuals, Block and Full
    two_phase/          a faster evaluation of the same function, which evaluation.py chooses where it applies

The rivals are in single_state.py, denseformer.py, hyper.py and mrla.py. registry.py finds a scheme by its name, and
drop_in.py puts one around a user's own sublayers.
"""
