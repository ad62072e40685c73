"""The states that a run can be in."""

import enum


class Status(enum.StrEnum):
    """Where a run stands. A result holds one of the first three; the others describe a run that has none."""

    FINISHED = "finished"
    """It trained to its last step and has a finite validation loss. Only such runs are fitted."""

    DIVERGED = "diverged"
    """A loss or a gradient was not finite, or the loss ended well above where it began. It is never retried."""

    FAILED = "failed"
    """An error or a kill ended it. The next sweep tries it again."""

    PENDING = "pending"
    """It has not taken a step yet."""

    RUNNING = "running"
    """A process holds its lock."""

    INTERRUPTED = "interrupted"
    """It has taken some steps, and no process holds its lock."""

    MISSING = "missing"
    """It has no result. The analysis says this in place of the three above, which it does not tell apart."""

    NO_LOSS = "no loss"
    """It is a row of a table that claims to be finished, but has no finite loss."""
