"""Notes and warnings. They go to stderr, which leaves stdout to results."""

import sys


def note(message: str) -> None:
    """Tells the user what is happening."""
    print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    """Tells the user of something that could mislead them, and lets the work go on."""
    note(f"warning: {message}")
