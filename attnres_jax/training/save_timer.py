"""Saving by time, so that a kill without notice costs minutes however slow the steps are."""

import math
import time

from attnres_jax.config import RunConfig
from attnres_jax.parallel import hosts


class SaveTimer:
    """Turns `checkpoint.minutes` into a step. The leader's clock decides, since all hosts must save the same one."""

    def __init__(self, config: RunConfig, step: int) -> None:
        self._seconds = 60 * (config.checkpoint.minutes or math.inf)
        self._steps_between_lines = config.logging.every
        self._seconds_per_step = 0.0
        self.restart(step)

    def restart(self, step: int) -> None:
        """Takes note of a save. All hosts must call this together."""
        self._saved_step = step
        self._deadline = time.monotonic() + self._seconds
        self.look_ahead(step, self._seconds_per_step)

    def look_ahead(self, step: int, seconds_per_step: float) -> None:
        """Sets `due_step` from the present pace. All hosts must call this together."""
        self._seconds_per_step = seconds_per_step
        is_timed = seconds_per_step > 0 and math.isfinite(self._seconds)
        self.due_step: int | None = hosts.from_leader(lambda: self._last_step_in_time(step)) if is_timed else None

    def is_due(self, step: int) -> bool:
        return self.due_step is not None and step >= self.due_step

    def _last_step_in_time(self, step: int) -> int:
        last = step + int((self._deadline - time.monotonic()) / self._seconds_per_step)
        # A pause between two lines of metrics would add a line that other runs lack.
        at_line = last - last % self._steps_between_lines
        return max(at_line if at_line > self._saved_step else last, self._saved_step + 1)
