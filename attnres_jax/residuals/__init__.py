"""Residual schemes: the rules by which a model's sublayers read and extend the hidden state.

Read the files in this order:

    scheme.py           the interface that every scheme implements
    stack.py            the depth loop, which runs the sublayers under any scheme
    depth_attention.py  the softmax over depth, beside the paper's formula
    attnres.py          Attention Residuals, Block and Full
    two_phase/          a faster evaluation of the same function, which evaluation.py chooses where it applies

The rivals are in single_state.py, denseformer.py, hyper.py, mrla.py and rivals/. The other files serve any scheme:

    registry.py         finding one by its name, and loading plugins
    patches.py          keeping what a plugin changes in other code to its own runs
    extras.py           what it logs and adds to the loss
    clock.py            its step and random keys
    reports.py          its depth weights at every site
    survey.py           what a trace reveals of it, with traced_flops.py for its cost
    faults.py           the message for an error in its code
    drop_in.py          putting it around a user's own sublayers
"""
