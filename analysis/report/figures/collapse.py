"""Figures of `attnres collapse`, from its JSON."""

from analysis.report.figures.inspection import of_collapse

__all__ = ["of_collapse"]
