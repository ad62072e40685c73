"""What every other part may use: errors, settings, paths and progress. Nothing here imports JAX."""
