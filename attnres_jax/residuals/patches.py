"""What a plugin changes outside itself as it loads, such as a function of ours that it replaces.

Such a *patch* belongs to the plugin's runs alone. So it is taken back as soon as the plugin has loaded, and a model
puts its own patches in force whenever it is built or bound. One process can then count or evaluate any mix of runs.

This covers our modules and classes, the public names of JAX, Flax and Optax, and JAX's options. Training does not rest
on that list: a worker never serves runs with different plugins.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import pydantic

_LIBRARIES = ("jax", "flax", "optax")
_ABSENT = object()


class Patch(NamedTuple):
    """One name that a plugin has bound to something else."""

    name: str
    assign: Callable[[Any], None]
    original: Any
    replacement: Any


_in_force: list[Patch] = []


def put_in_force(patches: Sequence[Patch]) -> None:
    """Applies these patches, and takes back all others."""
    if list(map(id, patches)) == list(map(id, _in_force)):
        return
    for patch in reversed(_in_force):
        patch.assign(patch.original)
    for patch in patches:
        patch.assign(patch.replacement)
    _in_force[:] = patches
    jax.clear_caches()  # A function under `jit` would keep what it was traced with.


def any_in_force() -> bool:
    """Tells whether the model that is being built or run has a patch."""
    return bool(_in_force)


@contextlib.contextmanager
def recording() -> Iterator[list[Patch]]:
    """Takes back what the block patches. The list that it yields holds those patches afterwards."""
    put_in_force([])
    importlib.import_module("attnres_jax.training.program")  # A change shows only in what was loaded before it.
    namespaces = [(name, owner, dict(vars(owner))) for name, owner in _watched()]
    options = dict(jax.config.values)
    found: list[Patch] = []
    try:
        yield found
    finally:
        for name, owner, before in namespaces:
            found += _changes(name, owner, before)
        for option, value in jax.config.values.items():
            if options.get(option, value) != value:
                found.append(Patch(option, functools.partial(jax.config.update, option), options[option], value))
        _in_force[:] = found
        put_in_force([])


def _watched() -> Iterator[tuple[str, Any]]:
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        if package in _LIBRARIES and "._" not in name and module is not None:
            yield name, module
        elif package == "attnres_jax":
            yield name, module
            for member in list(vars(module).values()):
                # Pydantic completes a class at its first use, which is no patch.
                is_ours = isinstance(member, type) and member.__module__ == name
                if is_ours and not issubclass(member, pydantic.BaseModel):
                    yield f"{name}.{member.__name__}", member


def _changes(name: str, owner: Any, before: Mapping[str, Any]) -> Iterator[Patch]:
    for key, value in list(vars(owner).items()):
        original = before.get(key, _ABSENT)
        # A new name matters only where it overrides a member that a class inherits.
        is_override = isinstance(owner, type) and hasattr(value, "__get__") and hasattr(super(owner, owner), key)
        is_private_state = key.startswith("_") and not name.startswith("attnres_jax")
        if value is not original and (key in before or is_override) and not is_private_state:
            yield Patch(f"{name}.{key}", functools.partial(_assign, owner, key), original, value)


def _assign(owner: Any, key: str, value: Any) -> None:
    if value is _ABSENT:
        delattr(owner, key)
    else:
        setattr(owner, key, value)
