"""Turning an exception in a user's scheme into a message that names the file, the line and the member."""

import contextlib
import traceback
from collections.abc import Collection, Iterator

from attnres_jax.base.errors import UserError

_LONGEST_CAUSE = 500


def is_users(scheme_class: type) -> bool:
    """Tells whether a class was written outside this library."""
    return not scheme_class.__module__.startswith("attnres_jax.")


@contextlib.contextmanager
def blaming(scheme_class: type, kind: str = "scheme") -> Iterator[None]:
    """Raises a `UserError` in place of whatever a user's scheme or sublayer raises. The original is its cause."""
    try:
        yield
    except Exception as error:
        if not is_users(scheme_class):
            raise
        place = last_place(error, _source_files(scheme_class))
        raise UserError(f"The {kind} {scheme_class.__name__} fails{place}: {cause(error)}") from error


def last_place(error: BaseException, files: Collection[str]) -> str:
    """Returns the last line of `files` that an error passed through, as " at FILE:LINE, in NAME", or else nothing."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
    if not frames:
        return ""
    return f" at {frames[-1].filename}:{frames[-1].lineno}, in {frames[-1].name}"


def cause(error: BaseException) -> str:
    """Words an error in one line. JAX's go on for many."""
    if isinstance(error, UserError):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:_LONGEST_CAUSE]}"


def _source_files(scheme_class: type) -> set[str]:
    """Asks the methods, which also know the cell of a notebook that they were written in."""
    files = set()
    for base in scheme_class.__mro__:
        if is_users(base) and not base.__module__.startswith("flax."):
            members = vars(base).values()
            files |= {member.__code__.co_filename for member in members if hasattr(member, "__code__")}
    return files
