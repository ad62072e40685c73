"""The shapes that all attention sublayers share, and the two reshapes between channels and heads.

Query heads come in `groups`, and the heads of a group share one key head and one value head. In plain multi-head
attention every head is a group of its own. A value may have another size than a key.
"""

from jaxtyping import Array, Float

type Queries = Float[Array, "batch time heads key_size"]
type Keys = Float[Array, "batch time groups key_size"]
type Values = Float[Array, "batch time groups value_size"]
# What attention returns: for each query, a mixture of values.
type Mixed = Float[Array, "batch time heads value_size"]
type PerHead = Float[Array, " heads"]


def split_heads(x: Float[Array, "batch time channels"], size: int) -> Float[Array, "batch time heads size"]:
    """Cuts the channels into heads of `size` neighbouring channels each."""
    batch, time, _ = x.shape
    return x.reshape(batch, time, -1, size)


def merge_heads(x: Float[Array, "batch time heads size"]) -> Float[Array, "batch time channels"]:
    """Lays the heads side by side again, which undoes `split_heads`."""
    batch, time, _, _ = x.shape
    return x.reshape(batch, time, -1)
