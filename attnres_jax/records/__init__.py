"""The types of the files that runs and studies store: see docs/reference/formats.md. Nothing here imports JAX."""
