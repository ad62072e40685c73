"""How long a sweep takes on this machine's CPU, from a few steps that are timed here.

A data sheet says nothing about that: tiny models run far below the peak, and compiling them takes as long as training.
"""

import os
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import note
from attnres_jax.parallel import runtime
from attnres_jax.parallel.mesh import make_mesh
from attnres_jax.residuals import registry
from attnres_jax.training.program import Program
from sweeps.placement.machine import Machine, Share
from sweeps.placement.tasks import Task
from sweeps.planning.runs import Run

_SECONDS_TO_TIME = 1.0
# A step of this many FLOPs takes a core about a minute.
_MOST_FLOPS_TO_TIME = 2e12
# Starting the sweep and drawing its report; and for each run, its weights, its checkpoint and its records.
_SECONDS_A_SWEEP = 30
_SECONDS_A_RUN = 1.2
# A larger model makes better use of a core: about this power of its parameters, from 10k to 80k of them.
_GAIN_WITH_SIZE = 0.4
# Tuning takes about this many times its fewest trials. Here they are so large a part that a margin would not do.
_TRIALS_OVER_FEWEST = 1.8


class _Pace(NamedTuple):
    """What one core does with one model."""

    params: int
    compile_seconds: float
    flops_per_second: float

    def flops_per_second_of(self, other: Run) -> float:
        return self.flops_per_second * (other.account.params / self.params) ** _GAIN_WITH_SIZE


class CpuClock:
    """Times a model of each variant, and once more when it is asked about far larger ones."""

    def __init__(self) -> None:
        runtime.configure(cpu_devices=1)
        jax.config.update("jax_enable_compilation_cache", False)  # The sweep will have to compile.
        self._machine = Machine.here("cpu", 1, 1, None, False)
        self._paces: dict[str, _Pace] = {}

    def hours(self, tasks: Sequence[Task]) -> float:
        """Estimates the time of a sweep with one job on each core."""
        for run in (task.run for task in tasks):
            if run.account.flops > _MOST_FLOPS_TO_TIME * run.account.steps:
                raise UserError(f"A step of {run.name} is too large to time on a CPU. Name an accelerator in --chip.")
        if not tasks:
            return 0.0
        jobs = min(self._machine.most_jobs, len(tasks))
        seconds = 0.0
        for variant in dict.fromkeys(task.run.config.variant for task in tasks):
            own = sorted((task for task in tasks if task.run.config.variant == variant), key=lambda task: task.flops)
            pace = self._pace_near(own[len(own) * 3 // 4].run)
            for task in own:
                training = _SECONDS_A_RUN + task.flops / pace.flops_per_second_of(task.run)
                seconds += training * (_TRIALS_OVER_FEWEST if task.is_trial else 1)
            seconds += len({task.program for task in own}) * pace.compile_seconds
        longest = max(task.length / self._paces[task.run.config.variant].flops_per_second for task in tasks)
        return (_SECONDS_A_SWEEP + max(seconds / jobs, longest)) / 3600

    def _pace_near(self, run: Run) -> _Pace:
        known = self._paces.get(run.config.variant)
        if known is None or run.account.params > 3 * known.params:
            note(f"Timing {run.config.size_name} {run.config.variant} on this CPU.")
            with Share(cores=self._machine.cores[:1] if hasattr(os, "sched_setaffinity") else ()).pinned():
                self._paces[run.config.variant] = _measure(run)
        return self._paces[run.config.variant]


def _measure(run: Run) -> _Pace:
    """Counts this process's own seconds, which other work on the machine does not add to."""
    registry.activate(run.config.active_plugins)
    program = Program(run.config, run.account.vocab_size, make_mesh({}, jax.devices()[:1]))
    start = time.process_time()
    steps = program.compiled_steps()
    step, _ = steps.train, steps.evaluate
    state = program.initial_state(program.initial_weights())
    compile_seconds = time.process_time() - start

    shape = (program.rows, run.config.data.context + 1)
    batch = jax.numpy.asarray(np.random.default_rng(0).integers(run.account.vocab_size, size=shape, dtype=np.int32))
    state, _ = jax.block_until_ready(step(state, batch, program.rates(1e-3)))  # A deep model's first step is slow.
    count = 0
    start = time.process_time()
    while time.process_time() - start < _SECONDS_TO_TIME:
        state, _ = jax.block_until_ready(step(state, batch, program.rates(1e-3)))
        count += 1
    flops = count * run.account.flops / run.account.steps
    return _Pace(run.account.params, compile_seconds, flops / (time.process_time() - start))
