"""Writing tables, figures and pages into a folder that may also hold the user's own files.

The folder keeps a list of what we wrote there, with hashes. Only a file that still has its hash is ever overwritten or
deleted.
"""

import hashlib
import itertools
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import ClassVar

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import warn
from attnres_jax.base.paths import make_folder, write_bytes
from attnres_jax.records.files import WRITTEN, CheckedRecord

REPLACED = "replaced"
PAGE_MARK = b'<meta name="generator" content="attnres-jax">'
# What tells our files from other people's in a folder from before there were lists.
_MARKS = {
    ".csv": b"attnres_format",
    ".html": PAGE_MARK,
    ".json": b'"format": ',
    ".tex": rb"% Needs \usepackage{booktabs}.",
}

# The content of each file by its path in the folder. None stands for a file of ours that this result does not have.
Files = Mapping[str, bytes | None]


class Written(CheckedRecord):
    """The list of what we wrote into a folder."""

    FILE: ClassVar[str] = WRITTEN

    files: dict[str, list[str]]
    """The SHA-256 of each file by name. While a file is being replaced, both the old and the new one count."""


def write_outputs(folder: Path, files: Files, keep_old: bool = False) -> None:
    """Replaces what we last wrote into `folder` with `files`, so that no earlier file passes for a part of this result.

    A file of ours that may have been edited since is moved to `replaced/`, and with `keep_old` all of ours are. The
    user's own files stay.

    Raises:
        UserError: One of the user's files has the name of one in `files`. Nothing has been written.
    """
    make_folder(folder)
    written = Written.read_if_intact(folder)
    old = written.files if written else {name: [] for name in files if _has_our_mark(folder / name)}
    new = {name: content for name, content in files.items() if content is not None}
    new_hashes = {name: [_hash(content)] for name, content in new.items()}
    allowed = {name: old.get(name, []) + new_hashes.get(name, []) for name in [*new, *old]}

    # The list is not trusted to name only files inside the folder.
    inside = [name for name in allowed if not {"", ".", ".."} & set(name.split("/"))]
    present = [name for name in inside if _is_there(folder, name)]
    changed = sorted(name for name in present if _hash((folder / name).read_bytes()) not in allowed[name])
    for name in changed:
        if name not in old:
            raise UserError(f"{folder / name} is in the way, and attnres did not write it. Move it, and try again.")
    if keep_old:
        _keep(folder, sorted(name for name in present if name in old), "are from other runs")
    elif changed:
        _keep(folder, changed, "may have been edited since attnres wrote them")

    Written(files=allowed).write(folder)
    for name, content in new.items():
        _write(folder, name, content)
    for name in set(present) - set(new):
        (folder / name).unlink(missing_ok=True)
    Written(files=new_hashes).write(folder)


def _is_there(folder: Path, name: str) -> bool:
    """A link to a folder leads elsewhere, and nothing there is ours."""
    subfolders = [folder / str(parent) for parent in PurePosixPath(name).parents[:-1]]
    if (folder / name).exists() and any(subfolder.is_symlink() for subfolder in subfolders):
        raise UserError(f"{folder / name} is in the way, and lies behind a link. Move it, and try again.")
    return (folder / name).exists()


def _write(folder: Path, name: str, content: bytes) -> None:
    if not (folder / name).parent.exists():
        make_folder((folder / name).parent)
    write_bytes(folder / name, content)


def _keep(folder: Path, names: list[str], reason: str) -> None:
    places = (folder / REPLACED / str(number) for number in itertools.count(1))
    place = next(place for place in places if not place.exists())
    for name in names:
        _write(place, name, (folder / name).read_bytes())
    warn(f"These files {reason}, and are kept in {place}: {', '.join(names)}.")


def _has_our_mark(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.suffix == ".png":
        return _has_our_mark(path.with_suffix(".pdf"))
    content = path.read_bytes()
    if path.suffix == ".pdf":
        # Matplotlib dates a PDF unless it is told not to.
        return b"Matplotlib" in content and b"/CreationDate" not in content
    return path.suffix in _MARKS and _MARKS[path.suffix] in content


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
