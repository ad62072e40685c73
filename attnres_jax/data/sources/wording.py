"""How files and their text are shown in messages."""

from collections.abc import Sequence

from attnres_jax.data.sources.listing import SourceFile

_MOST_NAMES = 8


def some_of(files: Sequence[SourceFile]) -> str:
    """Returns the names of the files, or of the first few and a count of the rest."""
    names = ", ".join(printable(str(file.name)) for file in files[:_MOST_NAMES])
    others = len(files) - _MOST_NAMES
    return f"{names} and {others:,} more" if others > 0 else names


def printable(text: str) -> str:
    """Returns a user's text with escapes for whatever a terminal would act on or could not show."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
