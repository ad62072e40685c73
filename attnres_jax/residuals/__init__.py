"""Residual schemes: one file per family, on the interface in scheme.py."""
