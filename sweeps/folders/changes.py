"""Saying in words how a stored run differs from the one that is wanted now."""

import platform

from attnres_jax.config import STDLIB
from attnres_jax.records.run import Result
from sweeps.planning.layering import Tree
from sweeps.planning.runs import Run

# Defining settings that are hashes, whose values would tell a reader nothing.
_HASHED = {
    "fingerprint.corpus": "the corpus's training split has changed",
    "fingerprint.eval_set": "the validation set has changed",
    "fingerprint.tokenizer": "the tokenizer has changed",
    "fingerprint.packing": "the corpus is cut into other windows",
    "plugins": "a plugin's file has changed",
    "revision": "the code has been edited: ours, or what a plugin imports or reads",
    "train.init_from": "the run that it starts from has changed",
    "numerics": "this version of attnres corrects what runs compute",
}


def describe_changes(old: Tree, new: Tree) -> list[str]:
    """Returns a phrase for each defining setting that differs between two runs."""
    changes = []
    for key in sorted(old.keys() | new.keys()):
        if old.get(key) == new.get(key):
            continue
        if key in _HASHED:
            changes.append(_HASHED[key])
        else:
            changes.append(f"{key} was {old.get(key, 'the default')}, is now {new.get(key, 'the default')}")
    return changes


def describe_change_of_python(old: Result, new: Run) -> list[str]:
    """Returns a phrase if the built-in corpus has changed with Python, which a user would not suspect."""
    was_built_in = old.config["data"]["corpus"] == STDLIB
    is_built_in = new.config.data.corpus == STDLIB
    if not (was_built_in and is_built_in) or old.fingerprints == new.fingerprints:
        return []
    version_then = old.versions.get("python")
    version_now = platform.python_version()
    if version_then == version_now:
        return []
    return [f"the built-in corpus is Python's standard library, and Python was {version_then}, is now {version_now}"]
