"""The measures of rank collapse, on states that are small enough to work out."""

import numpy as np
import pytest

from attnres_jax.diagnostics import collapse


def test_the_collapse_measures_by_hand():
    apart = np.eye(2)
    close = np.array([[1, 0.1], [1, -0.1]])
    same = np.ones((2, 2))
    found = collapse.measures(np.stack([apart, close, same])[:, None])
    residuals = [0.5**0.5, 0.1 / 1.01**0.5, 0]
    assert found.relative_residual == pytest.approx(residuals)
    assert found.mean_cosine == pytest.approx([0, 0.99 / 1.01, 1])
    assert found.singular_ratio == pytest.approx([1, 0.1, 0], abs=1e-12)
    assert found.exponent == [pytest.approx(np.log(residuals[1]) / np.log(residuals[0])), None]
