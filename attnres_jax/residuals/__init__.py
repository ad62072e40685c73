"""Residual schemes: the rules by which a model's sublayers read and extend the hidden state.

Read the files in this order:

    scheme.py           the interface that every scheme implements
    stack.py            the depth loop, which runs the sublayers under any scheme
    depth_attention.py  the softmax over depth, beside the paper's formula
    attnres.py          Attention Residuals, Block and Full
    two_phase/          a faster evaluation of the same function, which dispatch.py chooses where it applies

The schemes, by what they keep. Their modules are public import paths. docs/explanations/rivals.md has their sources
and our changes. In their formulas h is the hidden state, e the embedding, f a sublayer and Norm an RMSNorm.

    one hidden state           single_state.py
    several streams            hyper.py, identity_hc.py, gated_residual.py
    a history of states        denseformer.py, muddformer.py, shortcuts.py
    attention over the depth   attnres.py, delta.py, mrla.py

The other files serve any scheme:

    registry.py         finding one by its name, and loading plugins
    patches.py          keeping what a plugin changes in other code to its own runs
    extras.py           what it logs and adds to the loss
    clock.py            its step and random keys
    tracing.py          what a trace reveals of it, such as its cost
    faults.py           the message for an error in its code
    drop_in.py          putting it around a user's own sublayers
    rivals.py           import paths that the plugins of stored runs use
"""
