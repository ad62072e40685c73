"""What a scheme gives beside the hidden state: the values that it logs, and its terms of the loss.

A scheme's methods return neither. They call `Scheme.log` and `Scheme.add_loss`, which write to the recording that the
depth loop has opened around the call. The loop then puts what was recorded among the sublayers' stats. So it leaves a
rematerialised site, a part of a batch and a stage of a pipeline in the same way as every other stat.
"""

import contextlib
import contextvars
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from attnres_jax.base.errors import UserError
from attnres_jax.nn.norm import wide_dtype
from attnres_jax.nn.stats import MEAN, Stats

# The names among the stats. A logged value's own name follows `_LOGGED`, and its first axis has an entry for each call.
LOSS = f"{MEAN}scheme_loss"
_LOGGED = f"{MEAN}logged/"

_recorded: contextvars.ContextVar[Stats | None] = contextvars.ContextVar("recorded", default=None)
_in_users_model = contextvars.ContextVar("in_users_model", default=False)


class Extras(NamedTuple):
    """All that a scheme gave in one training pass."""

    loss: Float[Array, ""] | None
    """The sum of its terms of the loss, or None if it added none."""

    logged: dict[str, Array]
    """Its logged values by name. The first axis has an entry for each call of `log`, in the order of depth."""


def collect(stats: Sequence[Stats]) -> Extras:
    """Picks the scheme's extras out of the stats of all sublayers."""
    own_stats = [{name: value for name, value in site.items() if _is_extra(name)} for site in stats]
    joined: Stats = functools.reduce(join, own_stats, {})
    loss = joined.pop(LOSS, None)
    return Extras(loss, {name.removeprefix(_LOGGED): value for name, value in joined.items()})


def join(earlier: Stats, later: Stats) -> Stats:
    """Returns the stats of two steps of one pass together. Only extras may be in both."""
    joined = earlier | later
    for name in sorted(earlier.keys() & later.keys()):
        if name == LOSS:
            joined[name] = earlier[name] + later[name]
            continue
        first_shape = earlier[name].shape[1:]
        second_shape = later[name].shape[1:]
        if first_shape != second_shape:
            raise UserError(
                f"'{name.removeprefix(_LOGGED)}' is logged with the shapes {first_shape} and {second_shape}. "
                "Give each shape a name of its own."
            )
        joined[name] = jnp.concatenate([earlier[name], later[name]])
    return joined


@contextlib.contextmanager
def recording(training: bool) -> Iterator[Stats]:
    """Yields the stats that the scheme's calls inside the block fill. They stay empty unless the pass is training."""
    recorded: Stats = {}
    token = _recorded.set(recorded if training else None)
    try:
        yield recorded
    finally:
        _recorded.reset(token)


@contextlib.contextmanager
def in_users_model() -> Iterator[None]:
    """Marks a pass of `ResidualStack`, whose loss and training loop are the user's."""
    token = _in_users_model.set(True)
    try:
        yield
    finally:
        _in_users_model.reset(token)


def is_in_users_model() -> bool:
    return _in_users_model.get()


def is_training() -> bool:
    return _recorded.get() is not None


def log(name: str, value: ArrayLike, axis: int | Sequence[int] | None) -> None:
    """Does the work of `Scheme.log`."""
    if not isinstance(name, str) or not name:
        raise UserError(f"log takes a name and then a value, but the name is {name!r}.")
    if is_training():
        mean = jax.lax.stop_gradient(_mean(value, axis))
        _record({_LOGGED + name: mean[None]})


def add_loss(value: ArrayLike) -> None:
    """Does the work of `Scheme.add_loss`."""
    if is_in_users_model():
        raise UserError("ResidualStack cannot run a scheme that calls add_loss, as it does not compute your loss.")
    if is_training():
        _record({LOSS: _mean(value, axis=None)})


def _record(stats: Stats) -> None:
    recorded = _recorded.get()
    assert recorded is not None
    recorded.update(join(recorded, stats))


def _mean(value: ArrayLike, axis: int | Sequence[int] | None) -> Array:
    array = jnp.asarray(value)
    return array.astype(wide_dtype(array.dtype)).mean(axis)


def _is_extra(name: str) -> bool:
    return name == LOSS or name.startswith(_LOGGED)
