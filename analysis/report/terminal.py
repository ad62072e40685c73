"""An analysis as plain text that fits a terminal."""

import textwrap

COLUMNS = 100


def wrap(text: str) -> str:
    """Breaks a paragraph into lines that fit, and indents all but the first."""
    return textwrap.fill(text, COLUMNS, subsequent_indent="  ")
