"""How alike the tokens of a sequence have become (Dong, Cordonnier and Loukas, ICML 2021)."""

import numpy as np
from jaxtyping import Float

type Tokens = Float[np.ndarray, "*batch time d"]


def relative_residual(x: Tokens) -> Float[np.ndarray, "*batch"]:
    """|X - mean token| / |X|: 0 when all tokens are one vector."""
    spread = np.linalg.norm(x - x.mean(axis=-2, keepdims=True), axis=(-2, -1))
    return spread / np.maximum(np.linalg.norm(x, axis=(-2, -1)), np.finfo(float).tiny)


def cosine_map(x: Tokens) -> Float[np.ndarray, "*batch time time"]:
    unit = x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), np.finfo(float).tiny)
    return unit @ unit.swapaxes(-1, -2)


def measures(states: Float[np.ndarray, "depth batch time d"]) -> dict[str, list[float | None]]:
    """Each measure by depth, as its median over the batch."""
    x, time = states.astype(np.float64), states.shape[2]
    residual = relative_residual(x)
    singular = np.linalg.svd(x, compute_uv=False)
    # The exponent means nothing once the residual is rounding noise, or while its logarithm is 0.
    is_measurable = (residual[1:] > 100 * np.finfo(states.dtype).eps) & (residual[:-1] < 1)
    with np.errstate(all="ignore"):
        exponents = np.log(residual[1:]) / np.log(residual[:-1])
    by_sample = {
        "relative_residual": residual,
        "mean_cosine": cosine_map(x)[..., ~np.eye(time, dtype=bool)].mean(axis=-1),
        "singular_ratio": singular[..., 1] / np.maximum(singular[..., 0], np.finfo(float).tiny),
    }
    return {name: np.median(values, axis=1).tolist() for name, values in by_sample.items()} | {
        "exponent": [
            float(np.median(row[usable])) if usable.mean() > 0.5 else None
            for row, usable in zip(exponents, is_measurable, strict=True)
        ]
    }
