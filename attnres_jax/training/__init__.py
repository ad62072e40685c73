"""Training one run: the loop, the compiled step, the optimiser and checkpoints."""
