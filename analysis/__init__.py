"""Scaling-law fits and compute multipliers, for a study's folder or anyone's table. Never imports JAX.

`fit` and the `Analysis` that it returns are the public interface.
"""

from analysis.api import fit
from analysis.result import Analysis

__all__ = ["Analysis", "fit"]
