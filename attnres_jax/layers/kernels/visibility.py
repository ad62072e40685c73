"""Which keys a query may see: itself and those before it, within its window and its document."""

from jaxtyping import Array, Bool, Int

# For each token, the number of its document within its row. It never falls along a row.
type Documents = Int[Array, "batch time"]


def is_within_reach(
    query_places: Int[Array, "*shape"], key_places: Int[Array, "*other"], window: int | None
) -> Bool[Array, "..."]:
    """Tells whether each key is the query's own token or one of the `window - 1` before it. The places broadcast."""
    is_not_ahead = key_places <= query_places
    return is_not_ahead if window is None else is_not_ahead & (query_places - key_places < window)
