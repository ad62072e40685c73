"""Checksums of arrays, computed on the devices that hold them.

Each 32-bit word is scrambled together with its position in the whole array, and the results are added modulo 2^32.
That sum is exact in any order, so an array has one checksum on every mesh, and no host needs more than its own shards.
The scrambling is one-to-one, so a change within one word always shows. Wider damage is missed about once in 2^32.

Checkpoints store these numbers. The formula must therefore never change.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped, UInt32

from attnres_jax.training.verification import scramble


def checksums(arrays: Mapping[str, Array]) -> dict[str, int]:
    """Returns the checksum of each array, by name. All hosts must call this together, and all get the same answer."""
    # One array at a time: layers repeat their shapes, so a few small programs serve the whole model.
    return {name: int(_checksum(arrays[name])) for name in sorted(arrays)}


@jax.jit
def _checksum(array: Shaped[Array, "..."]) -> UInt32[Array, ""]:
    words = jax.lax.bitcast_convert_type(array, jnp.uint32)
    return jnp.sum(scramble(words, _positions(words.shape)), dtype=jnp.uint32)


def _positions(shape: tuple[int, ...]) -> UInt32[Array, "..."]:
    """Numbers the entries in row-major order. Flattening the array instead could gather it onto one device."""
    positions = jnp.zeros(shape, jnp.uint32)
    for axis, length in enumerate(shape):
        positions = positions * np.uint32(length) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    return positions
