"""Timing a run by activity, so that compiling and saving never count as training."""

import contextlib
import time
from collections.abc import Iterator
from typing import Literal

from attnres_jax.records.run import UNKNOWN_SETUP, Clock

type Activity = Literal["steady", "compile", "evaluation", "diagnostics", "checkpoint"]

NO_TIME = Clock(steady=0, steady_steps=0, compile=0, evaluation=0, diagnostics=0, checkpoint=0)


class Stopwatch:
    """Adds to a run's `clock`. A resumed run starts from the clock in its checkpoint.

    Args:
        clock: The time so far.
        devices: How many devices this process trains on. They also stand for those of an earlier part, if the clock
            does not tell.
    """

    def __init__(self, clock: Clock, devices: int) -> None:
        self.clock = clock
        self._devices = devices
        self._device_seconds = clock.steady_device_seconds or clock.steady * devices

    def add(self, activity: Activity, seconds: float) -> None:
        """Charges `seconds` to one activity."""
        total = getattr(self.clock, activity) + seconds
        self.clock = self.clock.model_copy(update={activity: total})

    def add_steady_steps(self, steps: int, seconds: float) -> None:
        """Counts training steps that ran at full speed."""
        self.add("steady", seconds)
        self._device_seconds += seconds * self._devices
        totals = {"steady_steps": self.clock.steady_steps + steps, "steady_device_seconds": self._device_seconds}
        self.clock = self.clock.model_copy(update=totals)

    def note_setup(self, setup: str) -> None:
        """Records what the next steady steps ran under."""
        earlier = self.clock.setups or ([UNKNOWN_SETUP] if self.clock.steady_steps else [])
        self.clock = self.clock.model_copy(update={"setups": list(dict.fromkeys([*earlier, setup]))})

    def add_reference_call(self, seconds: float) -> None:
        """Counts one call of the reference program."""
        totals = {
            "reference": (self.clock.reference or 0) + seconds,
            "reference_calls": (self.clock.reference_calls or 0) + 1,
        }
        self.clock = self.clock.model_copy(update=totals)

    @contextlib.contextmanager
    def charge(self, activity: Activity) -> Iterator[None]:
        """Charges the time of a `with` block to one activity."""
        start = time.perf_counter()
        yield
        self.add(activity, time.perf_counter() - start)

    def seconds_for(self, steps: int) -> float | None:
        """Returns how long `steps` steps take at the steady rate, or None before any has run at it."""
        if not self.clock.steady_steps:
            return None
        return self.clock.steady / self.clock.steady_steps * steps

    def device_seconds_for(self, steps: int) -> float | None:
        """Is like `seconds_for`, but counts each second once for every device that it was spent on."""
        if not self.clock.steady_steps:
            return None
        return self._device_seconds / self.clock.steady_steps * steps
