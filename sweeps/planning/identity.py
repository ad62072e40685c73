"""A run's identity: a hash of everything that decides its result, and of nothing else.

A sweep finds its finished runs by identity. So it trains nothing twice, and never takes a run of other settings or
other data for the one that it wants. The `Mark` on a setting in `attnres_jax/config/` says whether it counts.
"""

import hashlib
import json
import operator
from collections.abc import Mapping

from attnres_jax.base.settings import Mark, Settings, dump_without, with_former_defaults
from attnres_jax.config import RunConfig
from attnres_jax.residuals import registry
from attnres_jax.training.init_from import find_parent, windows_to_skip
from sweeps.planning.layering import Tree, flatten

# Raise it with a fix that changes the result of every run, so that no sweep mixes runs from before and after.
NUMERICS_VERSION = 1
SKIPPED_WINDOWS = "data.skipped_windows"
REVISION = "revision"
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


def defining_settings(config: RunConfig, steps: int, fingerprints: Mapping[str, str]) -> Tree:
    """Returns the part of what the identity hashes that needs no file, by dotted key. `Run` adds the entries below.

    Args:
        config: The run's settings.
        steps: Its length, in whichever unit the settings gave that.
        fingerprints: Those of its data, which stand in for the corpus's path.
    """
    settings = _own_settings(config)
    # The rest is what the settings marked RESOLVED_IN_IDENTITY stand for.
    settings |= flatten({key: _own_settings(own) for key, own in config.own_settings.items()})
    settings |= flatten({"fingerprint": dict(fingerprints)})
    settings["residual.scheme"] = config.scheme
    settings["train.steps"] = steps
    settings["numerics"] = NUMERICS_VERSION
    return settings


def parent_entries(config: RunConfig, fingerprints: Mapping[str, str]) -> Tree:
    """Returns what `train.init_from` stands for: the parent, and how far its line has read in this run's batches."""
    parent = find_parent(config)
    if parent is None:
        return {}
    entries: Tree = {"train.init_from": parent.result.identity}
    skipped = windows_to_skip(config, fingerprints)
    if skipped:
        entries[SKIPPED_WINDOWS] = skipped
    return entries


def plugin_entries(config: RunConfig) -> Tree:
    """Returns a hash of each plugin as it was last loaded, if the run uses anything of one."""
    if not config.own_parts:
        return {}
    return {"plugins": [registry.loaded(path).sha256 for path in config.plugins]}


def identity(settings: Tree) -> str:
    """Returns the hash of a run's defining settings, as twelve hexadecimal digits."""
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]


def former_entries(settings: Tree) -> Tree:
    """Returns a stored run's further validation sets, which version 0.1 counted among its defining settings."""
    return {key: value for key, value in settings.items() if key.startswith("data.eval_corpora.")}


def _own_settings(settings: Settings) -> Tree:
    """Settings at their default are omitted, so that a setting which a later version adds changes no identity.

    For a setting with a `FormerDefault`, it is that value which is omitted.
    """
    own = flatten(dump_without(settings, Mark.OUTSIDE_IDENTITY, Mark.RESOLVED_IN_IDENTITY, exclude_defaults=True))
    for key, former in flatten(with_former_defaults(type(settings), {})).items():
        own[key] = operator.attrgetter(key)(settings)
        if own[key] == former:
            del own[key]
    return own


def describe_changes(old: Tree, new: Tree) -> list[str]:
    """Returns a phrase for each defining setting that differs between two runs."""
    return [
        _HASHED.get(key) or f"{key} was {old.get(key, 'the default')}, is now {new.get(key, 'the default')}"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
    ]
