"""The states that a run can be in, and the rule by which one that reached its last step has collapsed."""

import enum

# A model has learned something once its loss lies this share below the uniform loss. A few steps do not get there.
_LEARNED = 0.25
# It has collapsed if no more than this share of that gain is left.
_LEFT = 0.1


class Status(enum.StrEnum):
    """Where a run stands. A result holds one of the first four; the others describe a run that has none."""

    FINISHED = "finished"
    """It trained to its last step and has a finite validation loss. Only such runs are fitted."""

    COLLAPSED = "collapsed"
    """It trained to its last step, but fell back to the loss of a uniform guess. It is never retried."""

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


# The endings that tell against a run's settings, and not against the machine that it ran on.
UNSTABLE = (Status.COLLAPSED, Status.DIVERGED)


def has_collapsed(loss: float, reached: float, uniform: float) -> bool:
    """Tells whether a run has lost nearly all that there was to learn.

    Args:
        loss: Its final loss.
        reached: A loss that was within its reach: its own lowest, or that of a run which is no larger.
        uniform: The loss of a uniform guess, which is the log of the vocabulary size.
    """
    gain = uniform - reached
    return gain >= _LEARNED * uniform and uniform - loss <= _LEFT * gain
