"""The whole decoder, what it costs, and how it runs as a pipeline."""
