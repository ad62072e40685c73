"""The types of the files that runs and studies store. docs/formats.md lists the files. Nothing here imports JAX."""
