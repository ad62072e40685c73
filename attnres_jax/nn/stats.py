"""What a sublayer reports beside its output, and how the reports on the parts of a batch are joined."""

from jaxtyping import Array, Shaped

# Arrays by name, such as the load on each expert or the largest attention logit.
type Stats = dict[str, Array]


def is_maximum(name: str) -> bool:
    """Tells by its name whether a stat is a maximum over the batch. Every other stat is a sum over the batch."""
    return name.startswith("max_")


def combine_parts(name: str, by_part: Shaped[Array, "parts *shape"]) -> Shaped[Array, "*shape"]:
    """Returns a stat's value for a whole batch, from its value for each part of the batch."""
    return by_part.max(axis=0) if is_maximum(name) else by_part.sum(axis=0)
