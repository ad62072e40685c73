"""Rotary position embedding (RoPE), which makes the product of a query and a key depend on their distance."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from attnres_jax.config.model import RopeScaling
from attnres_jax.nn.norm import widen


def rotate(
    x: Float[Array, "batch time heads size"],
    base: float,
    positions: Int[Array, "batch time"] | None = None,
    limit: int | None = None,
    scaling: RopeScaling | None = None,
) -> Float[Array, "batch time heads size"]:
    """Turns each pair of channels by an angle that grows with the position. Channel i pairs with i + size / 2.

    Args:
        x: Queries or keys.
        base: Pair i turns by `base ** (-2 i / size)` radians per position.
        positions: The position of each token. By default they count from 0 along the time axis.
        limit: A number above all of `positions`. By default it is the length of the time axis.
        scaling: How the slow pairs are slowed down further.
    """
    _, time, _, size = x.shape
    angles = _angles(time if limit is None else limit, size // 2, base, scaling or RopeScaling())

    first, second = jnp.split(widen(x), 2, axis=-1)
    cos = jnp.asarray(np.cos(angles).astype(first.dtype))
    sin = jnp.asarray(np.sin(angles).astype(first.dtype))
    if positions is not None:
        # Padding has negative positions, and must not turn into NaN.
        cos = jnp.take(cos, positions, axis=0, mode="clip")
        sin = jnp.take(sin, positions, axis=0, mode="clip")

    turned_first = first * cos - second * sin
    turned_second = second * cos + first * sin
    return jnp.concatenate([turned_first, turned_second], axis=-1).astype(x.dtype)


def _angles(positions: int, pairs: int, base: float, scaling: RopeScaling) -> Float[np.ndarray, "positions 1 pairs"]:
    """They are computed on the host in float64, as a float32 angle is off by 2e-3 at position 32,768."""
    radians_per_position = base ** (-np.arange(pairs) / pairs)
    kept_share = np.zeros(pairs)
    if scaling.original_context is not None:
        turns = scaling.original_context * radians_per_position / (2 * np.pi)
        kept_share = np.interp(turns, [scaling.slow_turns, scaling.fast_turns], [0, 1])
    radians_per_position *= kept_share + (1 - kept_share) / scaling.factor
    return np.arange(positions)[:, None, None] * radians_per_position
