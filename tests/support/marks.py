"""Leaving single cases of a test to `make test-slow`."""

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_except(quick, cases):
    """Returns all the cases, of which `make test` runs only the quick ones."""
    assert set(quick) <= set(cases)
    return [case if case in quick else slow(case) for case in cases]
