"""Presets, benchmarks and one-off experiments."""
