"""The copies of its plugin files that a run stores, and the rule for when a stored run's plugins may be run.

A run's records can name any path and claim anything, so nothing in its folder can show that its code is safe. The
proof lies outside: whoever starts a run leaves a *receipt* in their own cache folder, for that run's place and for the
path and contents of each plugin. A run's plugins are then run

- without asking, if they are unchanged and there is such a receipt, so the run is the user's own and has not moved;
- otherwise only with `trust_plugins`, from the originals if they are unchanged and else from the stored copies.

A file is never run unless it has the hash that went into the run's identity. A run of a built-in scheme runs no plugin.
"""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from attnres_jax.base.catalogue import BUILT_IN_SCHEMES
from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import cache_folder, is_remote, write_bytes
from attnres_jax.records.files import DamagedRecordError
from attnres_jax.records.run import RunHeader, RunRecord

PLUGINS = "plugins"
_RECEIPTS = "plugin_receipts"
_SHORT_HASH = 12


class UntrustedPluginError(UserError):
    """Opening a run would run code that the user has not asked to run."""


class Plugin(NamedTuple):
    """One plugin file of a run."""

    original: Path
    """Where it was when the run was announced."""

    sha256: str
    """The hash of what it held then."""

    def copy_in(self, folder: Path) -> Path:
        """Returns the place of its copy in a run's folder."""
        return folder / PLUGINS / self.sha256[:_SHORT_HASH] / self.original.name

    def read(self, path: Path) -> bytes | None:
        """Returns the contents of `path` if they are this plugin's, and otherwise None."""
        try:
            source = path.read_bytes() if path.is_file() else None
        except (OSError, ValueError):
            return None
        return source if source is not None and hashlib.sha256(source).hexdigest() == self.sha256 else None


def store(folder: Path, config: dict[str, Any], defining_settings: dict[str, Any]) -> None:
    """Copies a run's plugin files into its folder, and leaves the receipt. It is safe to repeat.

    Call it only for a run that was planned from the user's own study, and never with what a folder's records say.

    Args:
        folder: The run's folder.
        config: The run's settings, as plain values.
        defining_settings: What its identity hashes. A built-in scheme's have no plugins, and nothing is stored.
    """
    for plugin in _plugins(config, defining_settings, folder):
        copy = plugin.copy_in(folder)
        if plugin.read(copy) is not None:
            continue
        source = plugin.read(plugin.original)
        if source is None:
            raise UserError(f"plugins: {plugin.original} has changed since the run was planned. Start again.")
        copy.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(copy, source)
    leave_receipt(folder, config, defining_settings)


def leave_receipt(folder: Path, config: dict[str, Any], defining_settings: dict[str, Any]) -> None:
    """Is the part of `store` that concerns this machine. It changes nothing in the run's folder."""
    plugins = _plugins(config, defining_settings, folder)
    if plugins and not _has_receipt(folder, plugins):
        write_bytes(_receipt(folder, plugins), b"")


def plugins_of(folder: Path, header: RunHeader) -> list[Plugin] | None:
    """Returns the plugin files behind a stored run's scheme, or None if that is a built-in one."""
    # A stored plugin may have had a name before it became a built-in one. Only the record of the run tells.
    has_built_in_name = _scheme_name(header.config) in tuple(BUILT_IN_SCHEMES)
    if has_built_in_name and not header.config.get("plugins"):
        return None
    record = header if isinstance(header, RunRecord) else RunRecord.read(folder)
    if record is None and header.config.get("plugins"):
        raise UserError(
            f"{folder} has no {RunRecord.FILE}, which tells its plugins. Run its sweep again to rebuild it."
        )
    if record is None or "plugins" not in record.defining_settings:
        return None
    return _plugins(header.config, record.defining_settings, folder)


def stored_settings(folder: Path, header: RunHeader, trust_plugins: bool = False) -> dict[str, Any]:
    """Returns a stored run's settings, with `plugins` naming the files that may be run for it.

    Checking a `RunConfig` runs its plugins. So a stored `config` must never be checked without passing through here.

    Args:
        folder: The run's folder.
        header: Its `run.json` or `result.json`.
        trust_plugins: Whether the user has agreed to run the code that the folder holds or names.

    Raises:
        UntrustedPluginError: The run needs `trust_plugins`.
        UserError: A plugin's code is neither at its old place nor in the run's folder.
    """
    plugins = plugins_of(folder, header)
    if not plugins:
        return header.config | {"plugins": []}
    if not trust_plugins:
        _check_trust(folder, plugins)
    return header.config | {"plugins": [str(_runnable(folder, plugin)) for plugin in plugins]}


def announced_settings(folder: Path, record: RunRecord) -> dict[str, Any]:
    """Is `stored_settings` for a worker, which trains from the original plugin files or not at all.

    A Slurm job needs no receipt. The user submitted it for this very folder, and its node may have a cache of its own.
    """
    plugins = plugins_of(folder, record) or []
    if plugins and "SLURM_JOB_ID" not in os.environ and not _has_receipt(folder, plugins):
        raise UntrustedPluginError(
            "it names plugins, and you did not start it here. Run its study with `attnres sweep`."
        )
    for plugin in plugins:
        if plugin.read(plugin.original) is None:
            raise UserError(f"plugins: {plugin.original} has changed or gone since the run was planned. Start again.")
    return record.config | {"plugins": [str(plugin.original) for plugin in plugins]}


def _scheme_name(config: dict[str, Any]) -> object:
    residual = config.get("residual")
    named = residual.get("scheme") if isinstance(residual, dict) else None
    return named or config.get("variant")


def _plugins(config: dict[str, Any], defining_settings: dict[str, Any], folder: Path) -> list[Plugin]:
    if "plugins" not in defining_settings:
        return []
    paths = config.get("plugins")
    hashes = defining_settings["plugins"]
    if not (_is_texts(paths, r"[^\x00]+\.py") and _is_texts(hashes, "[0-9a-f]{64}")) or len(paths or ()) != len(hashes):
        raise DamagedRecordError(folder / RunRecord.FILE, "its plugins and their hashes do not match")
    return [Plugin(Path(path), sha256) for path, sha256 in zip(paths or (), hashes, strict=True)]


def _is_texts(values: object, pattern: str) -> bool:
    return isinstance(values, list) and all(isinstance(text, str) and re.fullmatch(pattern, text) for text in values)


def _check_trust(folder: Path, plugins: Sequence[Plugin]) -> None:
    if not _has_receipt(folder, plugins):
        raise _untrusted(
            folder, plugins, "the run was moved or copied, or this machine has no receipt that you started it"
        )
    for plugin in plugins:
        if plugin.read(plugin.original) is None:
            what_happened = "has changed" if plugin.original.exists() else "is gone"
            raise _untrusted(folder, plugins, f"{plugin.original} {what_happened}")


def _untrusted(folder: Path, plugins: Sequence[Plugin], reason: str) -> UserError:
    files = ", ".join(str(_intact_file(folder, plugin, prefer_copy=True)) for plugin in plugins)
    return UntrustedPluginError(
        f"{folder} needs its plugin code, and {reason}. Read {files}. If you trust it, run it with --trust-plugins, "
        "or in Python with trust_plugins=True."
    )


def _intact_file(folder: Path, plugin: Plugin, prefer_copy: bool) -> Path:
    copy = plugin.copy_in(folder)
    candidates = (copy, plugin.original) if prefer_copy else (plugin.original, copy)
    for path in candidates:
        if plugin.read(path) is not None:
            return path
    raise UserError(
        f"{folder} was trained with a version of {plugin.original} that is no longer there, and it holds no intact "
        f"copy. Put the file whose SHA-256 is {plugin.sha256} at {copy}."
    )


def _runnable(folder: Path, plugin: Plugin) -> Path:
    """The original comes first, as it may read files that lie beside it. A copy in a bucket is fetched."""
    path = _intact_file(folder, plugin, prefer_copy=False)
    if not is_remote(path):
        return path
    local = cache_folder(f"{PLUGINS}/{plugin.sha256}") / path.name
    write_bytes(local, path.read_bytes())
    return local


def _receipt(folder: Path, plugins: Sequence[Plugin]) -> Path:
    place = folder if is_remote(folder) else folder.resolve()
    facts = [str(place), *([str(plugin.original.absolute()), plugin.sha256] for plugin in plugins)]
    return cache_folder(_RECEIPTS) / hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def _has_receipt(folder: Path, plugins: Sequence[Plugin]) -> bool:
    """Several users may share one cache folder, so a receipt counts only for its owner."""
    receipt = _receipt(folder, plugins)
    return receipt.is_file() and receipt.stat().st_uid == os.getuid()
