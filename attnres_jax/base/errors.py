"""The error that stands for a user's mistake, and helpers that word its message."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class UserError(ValueError):
    """The input is wrong in a way that the user can mend.

    The message names the cause. The command line prints it without a traceback and exits with status 2.

    Examples:
        >>> import attnres_jax
        >>> try:
        ...     attnres_jax.ResidualStack([], width=8)
        ... except attnres_jax.UserError as error:
        ...     print(error)
        ResidualStack needs at least one sublayer.
    """


class AbsentError(UserError):
    """Data do not exist yet, or are not to be opened now. A plan can go on without them, but training cannot."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or tells the user which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(f"This needs {module}. In the project's folder, run: pip install '.[{extra}]'") from None


def suggest(word: object, known: Iterable[str]) -> str:
    """Returns a sentence that names the known word nearest to `word`, or all of them if none is near."""
    known = sorted(known)
    if not known:
        return "There are none."
    nearest = difflib.get_close_matches(str(word).strip().lower(), known, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(known)}."
