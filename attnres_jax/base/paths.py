"""Where caches live."""

import os
from pathlib import Path

from attnres_jax.base.errors import UserError


def cache_folder(name: str) -> Path:
    """A folder under `$ATTNRES_CACHE`, by default `~/.cache/attnres`. It is safe to delete."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "attnres"
    folder = Path(os.environ.get("ATTNRES_CACHE") or default).expanduser().absolute() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot create the cache folder {folder}: {error.strerror}. Set ATTNRES_CACHE to a writable one."
        ) from None
    return folder
