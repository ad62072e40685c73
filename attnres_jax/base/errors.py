"""The error that stands for a user's mistake."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class UserError(ValueError):
    """Bad input. The command line prints the message alone and exits with status 2."""


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(f"This needs {module}. In the project's folder, run: pip install '.[{extra}]'") from None


def suggest(word: object, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or else all of them."""
    known = sorted(known)
    nearest = difflib.get_close_matches(str(word).strip().lower(), known, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(known)}." if known else "There are none."
