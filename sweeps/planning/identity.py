"""A run's identity: a hash of everything that decides its result."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from attnres_jax.config import BUDGET_KEYS, RunConfig
from attnres_jax.training.init_from import find_parent
from sweeps.planning.layering import Tree, flatten

# Raise it with any fix that changes results, so that no sweep mixes runs from before and after.
NUMERICS_VERSION = 1

# Labels, paths, and settings that change how a result is computed or recorded but not the result.
_LEFT_OUT = {"variant", "size", "plugins", "residual", "mesh", "pipeline", "checkpoint", "logging"}
_KEYS_LEFT_OUT = {"model.depth_backend", "train.accumulate"}
_REPLACED = {"data.corpus", "train.init_from", *(f"train.{key}" for key in BUDGET_KEYS)}


def defining_settings(config: RunConfig, steps: int, fingerprints: Mapping[str, str]) -> Tree:
    """Settings at their default are omitted, so a setting that a later version adds changes no identity."""
    settings = flatten(config.model_dump(exclude_defaults=True, exclude=_LEFT_OUT))
    settings = {key: value for key, value in settings.items() if key not in _KEYS_LEFT_OUT | _REPLACED}
    settings |= flatten(config.scheme_settings.model_dump(mode="json", exclude_defaults=True), "residual.")
    settings |= flatten(dict(fingerprints), "fingerprint.")
    settings |= {"residual.scheme": config.scheme, "train.steps": steps, "numerics": NUMERICS_VERSION}
    if parent := find_parent(config):
        settings["train.init_from"] = parent.identity
    if config.uses_plugin_scheme:
        settings["plugins"] = [hashlib.sha256(Path(path).read_bytes()).hexdigest() for path in config.plugins]
    return settings


def identity(settings: Tree) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]
