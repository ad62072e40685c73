"""Passing a record from the leading host of a group to the others."""

from collections.abc import Callable

from attnres_jax.parallel import hosts
from attnres_jax.records.files import Record


def record_from_leader[R: Record](kind: type[R], decide: Callable[[], R]) -> R:
    """Calls `decide` on the leader alone. Every host gets its record, which travels as JSON, or its `UserError`."""
    values = hosts.from_leader(lambda: decide().to_json())
    return kind.model_validate(values)
