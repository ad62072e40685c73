"""Scaling-law fits and compute multipliers, for a study's folder or anyone's table. Never imports JAX.

`fit`, the `Analysis` that it returns, and `read_table` are the public interface.
"""

from analysis.api import fit, read_table
from analysis.result import Analysis

__all__ = ["Analysis", "fit", "read_table"]
