"""Handing a study to an existing scheduler."""
