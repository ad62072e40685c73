"""The benchmark of the time that a sweep spends outside its training steps.

It sweeps a study in a new process, as a user would, and then trains that study's slowest run alone, as a scheduler
would. The runs' own clocks tell where the time went.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import note
from attnres_jax.base.paths import cache_folder
from attnres_jax.records.files import Record
from attnres_jax.records.run import Result, RunRecord, Timings
from attnres_jax.records.study import RUNS
from sweeps.planning.layering import read_document
from sweeps.planning.study import load_study
from sweeps.running import protocol

# The activities outside the steps that a run's clock tells apart.
_CLOCKED = ("compile", "evaluation", "diagnostics", "checkpoint")


class Spread(Record):
    """One time in seconds, over the repeated sweeps."""

    median: float
    """The median."""

    low: float
    """The shortest."""

    high: float
    """The longest."""


class Overhead(Record):
    """The seconds that one run takes outside its training steps, by activity."""

    compile: Spread
    """In tracing, in loading programs from the cache, and in the first step."""

    evaluation: Spread
    """In computing validation losses."""

    diagnostics: Spread
    """In measuring the magnitudes by sublayer."""

    checkpoint: Spread
    """In waiting for checkpoints."""

    start_up_and_report: Spread
    """In all that no clock covers, such as imports, the initial weights and the report."""

    total: Spread
    """In all of these together."""


class OverheadReport(Record):
    """What `attnres bench sweep --json` prints."""

    in_sweep: Overhead
    """The mean over the runs of the sweep."""

    alone: Overhead
    """That of its slowest run, in a process of its own."""

    steps: int
    """The steps of each run."""

    repeats: int
    """The number of sweeps that were timed."""


class _Pass(NamedTuple):
    """The seconds of one sweep, under the names of the fields of `Overhead`."""

    in_sweep: dict[str, float]
    alone: dict[str, float]


def measure_overhead(source: str, steps: int, repeats: int, assignments: Sequence[str] = ()) -> OverheadReport:
    """Sweeps a study several times with a warm compilation cache, in temporary folders, with one job and no tuning.

    Args:
        source: The name of a preset, or the path of a study file.
        steps: The steps of each run. A few are enough, as the time around them hardly depends on their number.
        repeats: The number of sweeps that count. A first one that fills the cache does not.
        assignments: Overrides of the study's settings, each as `KEY=VALUE`.
    """
    assignments = ["tuning=null", f"train.steps={steps}", *assignments, "jobs=1"]
    load_study(read_document(source, ["studies"]), assignments)  # A mistake is reported here, and not by a child.

    cached_before = _cached_programs()
    note(f"Sweep 1 of {repeats}.")
    passes = [_one_pass(source, assignments)]
    if _cached_programs() - cached_before:
        note("That one filled the compilation cache, and does not count.")
        passes = []
    while len(passes) < repeats:
        note(f"Sweep {len(passes) + 1} of {repeats}.")
        passes.append(_one_pass(source, assignments))

    return OverheadReport(
        in_sweep=_summarise([one.in_sweep for one in passes]),
        alone=_summarise([one.alone for one in passes]),
        steps=steps,
        repeats=repeats,
    )


def _cached_programs() -> set[Path]:
    cache = Path(os.environ.get("JAX_COMPILATION_CACHE_DIR") or cache_folder("xla"))
    return set(cache.glob("*"))


def _one_pass(source: str, assignments: Sequence[str]) -> _Pass:
    with tempfile.TemporaryDirectory() as scratch:
        study = Path(scratch, "study")
        overrides = [f"--set={assignment}" for assignment in assignments]
        sweep_seconds = _time([sys.executable, "-P", "-m", "sweeps", "sweep", source, f"--out={study}", *overrides])
        clocks = {path.parent: _clock(path.parent) for path in study.glob(f"{RUNS}/*/{Result.FILE}")}
        slowest = max(clocks, key=lambda folder: _clocked_overhead(clocks[folder]))

        alone = Path(scratch, "alone")
        alone.mkdir()
        shutil.copy(slowest / RunRecord.FILE, alone)
        alone_seconds = _time([*protocol.COMMAND, "job", str(alone)])
        return _Pass(
            in_sweep=_seconds_per_run(sweep_seconds, list(clocks.values())),
            alone=_seconds_per_run(alone_seconds, [_clock(alone)]),
        )


def _time(command: Sequence[str]) -> float:
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise UserError(f"The sweep did not finish:\n{done.stderr[-2000:]}")
    return time.perf_counter() - start


def _clock(run_folder: Path) -> Timings:
    result = Result.read(run_folder)
    # Only a failed run has no clock, and then its process has failed too.
    assert result is not None and result.clock is not None
    return result.clock


def _clocked_overhead(clock: Timings) -> float:
    return sum(getattr(clock, activity) for activity in _CLOCKED)


def _seconds_per_run(wall_seconds: float, clocks: Sequence[Timings]) -> dict[str, float]:
    """Splits the time of a process that trained these runs by activity, as the mean for one run."""
    clocked = {}
    for activity in _CLOCKED:
        clocked[activity] = statistics.fmean(getattr(clock, activity) for clock in clocks)
    total = wall_seconds / len(clocks) - statistics.fmean(clock.steady for clock in clocks)
    return {**clocked, "start_up_and_report": total - sum(clocked.values()), "total": total}


def _summarise(passes: Sequence[dict[str, float]]) -> Overhead:
    spreads = {}
    for activity in Overhead.model_fields:
        seconds = [one[activity] for one in passes]
        spreads[activity] = Spread(median=statistics.median(seconds), low=min(seconds), high=max(seconds))
    return Overhead(**spreads)
