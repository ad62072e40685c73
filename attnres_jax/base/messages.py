"""Notes and warnings. They go to stderr, which leaves stdout to results."""

import contextlib
import sys


def note(message: str) -> None:
    """Tells the user what is happening. If stderr is closed or full, the note is lost and the work goes on."""
    if sys.stderr is None or sys.stderr.closed:
        return
    with contextlib.suppress(OSError):
        print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    """Tells the user of something that could mislead them, and lets the work go on."""
    note(f"warning: {message}")


def three_digits(number: float) -> str:
    """Rounds a number for a message, and gives a large one no exponent."""
    return f"{float(f'{number:.3g}'):,.10g}"
