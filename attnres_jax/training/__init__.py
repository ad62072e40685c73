"""Training one run: the loop, the compiled step, the optimizer and checkpoints."""
