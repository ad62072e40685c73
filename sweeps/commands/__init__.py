"""One module per command. `sweeps.cli` imports each on use, so `fit` and `status` never load JAX."""
