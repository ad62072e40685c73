"""How alike the tokens of a sequence have become (Dong, Cordonnier and Loukas, ICML 2021).

Below, X is one sequence's state, a matrix of tokens by channels.
"""

import itertools

import numpy as np
from jaxtyping import Float

from attnres_jax.records.files import Record

type Tokens = Float[np.ndarray, "*batch time d"]

# A divisor is at least this, so that a state of zeros gives 0 and not NaN.
_TINY = np.finfo(float).tiny
# A residual within this many roundings of zero is noise.
_NOISE_ROUNDINGS = 100


class CollapseMeasures(Record):
    """Four measures of rank collapse. Each is a list by depth, of medians over the sequences."""

    relative_residual: list[float]
    """r = |X - mean token| / |X|, which is 0 when all tokens are one vector."""

    mean_cosine: list[float]
    """The mean cosine between different tokens, which is then 1."""

    singular_ratio: list[float]
    """The second singular value of X over the first, which is then 0."""

    exponent: list[float | None]
    """log r after a layer over log r before it, so it has one entry fewer. Pure attention gives about 3. It is None
    where it can be measured for at most half of the sequences."""


def measures(states: Float[np.ndarray, "depth batch time d"]) -> CollapseMeasures:
    """Measures the states at each depth, in float64. Their own dtype decides what counts as rounding noise."""
    x = states.astype(np.float64)
    residuals = relative_residual(x)
    noise = float(_NOISE_ROUNDINGS * np.finfo(states.dtype).eps)
    return CollapseMeasures(
        relative_residual=_medians(residuals),
        mean_cosine=_medians(_mean_cosine(x)),
        singular_ratio=_medians(_singular_ratio(x)),
        exponent=[_exponent(before, after, noise) for before, after in itertools.pairwise(residuals)],
    )


def relative_residual(x: Tokens) -> Float[np.ndarray, "*batch"]:
    """Returns |X - mean token| / |X| for each sequence, in the Frobenius norm."""
    mean_token = x.mean(axis=-2, keepdims=True)
    spread = np.linalg.norm(x - mean_token, axis=(-2, -1))
    size = np.linalg.norm(x, axis=(-2, -1))
    return spread / np.maximum(size, _TINY)


def cosine_map(x: Tokens) -> Float[np.ndarray, "*batch time time"]:
    """Returns the cosine between every two tokens of each sequence."""
    lengths = np.linalg.norm(x, axis=-1, keepdims=True)
    directions = x / np.maximum(lengths, _TINY)
    return directions @ directions.swapaxes(-1, -2)


def _mean_cosine(x: Tokens) -> Float[np.ndarray, "*batch"]:
    different_tokens = ~np.eye(x.shape[-2], dtype=bool)
    return cosine_map(x)[..., different_tokens].mean(axis=-1)


def _singular_ratio(x: Tokens) -> Float[np.ndarray, "*batch"]:
    singular_values = np.linalg.svd(x, compute_uv=False)
    return singular_values[..., 1] / np.maximum(singular_values[..., 0], _TINY)


def _exponent(before: Float[np.ndarray, " batch"], after: Float[np.ndarray, " batch"], noise: float) -> float | None:
    """Returns the median exponent of one layer, from the relative residuals around it."""
    # The exponent means nothing once the residual is rounding noise, or while its logarithm is 0.
    is_measurable = (after > noise) & (before < 1)
    if is_measurable.mean() <= 0.5:
        return None
    with np.errstate(all="ignore"):
        exponents = np.log(after) / np.log(before)
    return float(np.median(exponents[is_measurable]))


def _medians(values: Float[np.ndarray, "depth batch"]) -> list[float]:
    return np.median(values, axis=1).tolist()
