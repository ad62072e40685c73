"""`attnres bench sweep`: the time that a sweep spends outside its training steps."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from attnres_jax import records
from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import cache_folder
from sweeps.cli.output import note, print_json, print_table
from sweeps.planning.layering import read_document
from sweeps.planning.study import load_study
from sweeps.running import worker

_CLOCKED = ("compile", "evaluation", "diagnostics", "checkpoint")

type Seconds = dict[str, float]


def bench_sweep(source: str, assignments: Sequence[str], steps: int, repeats: int, as_json: bool) -> int:
    """Runs are cut short, as the time around their steps hardly depends on how many there are."""
    assignments = ["tuning=null", f"train.steps={steps}", *assignments]
    load_study(read_document(source, ["studies"]), assignments)
    cache = Path(os.environ.get("JAX_COMPILATION_CACHE_DIR") or cache_folder("xla"))
    passes: list[dict[str, Seconds]] = []
    may_be_cold = True
    while len(passes) < repeats:
        note(f"Sweep {len(passes) + 1} of {repeats}.")
        known = set(cache.glob("*"))
        passes.append(_one_pass(source, assignments))
        if may_be_cold and set(cache.glob("*")) - known:
            note("That one filled the compilation cache, and does not count.")
            passes.clear()
        may_be_cold = False
    found = {
        case: {part: _spread([one[case][part] for one in passes]) for part in parts}
        for case, parts in passes[0].items()
    }
    if as_json:
        print_json({**found, "steps": steps, "repeats": repeats})
        return 0
    rows = [
        [part, *("{median:.2f} ({low:.2f} to {high:.2f})".format(**one[part]) for one in found.values())]
        for part in found["alone"]
    ]
    title = f"Seconds outside training steps with a warm compilation cache, median and range of {repeats}"
    print_table(title, ["", "mean run of the sweep", "its slowest run, in a process of its own"], rows)
    return 0


def _one_pass(source: str, assignments: Sequence[str]) -> dict[str, Seconds]:
    with tempfile.TemporaryDirectory() as scratch:
        study, alone = Path(scratch, "study"), Path(scratch, "alone")
        settings = [f"--set={one}" for one in assignments]
        wall = _time([sys.executable, "-P", "-m", "sweeps", "sweep", source, f"--out={study}", *settings])
        clocks = {path.parent: _clock(path.parent) for path in study.glob(f"{records.RUNS}/*/{records.RESULT}")}
        slowest = max(clocks, key=lambda folder: sum(clocks[folder][part] for part in _CLOCKED))
        alone.mkdir()
        (alone / records.RUN).write_bytes((slowest / records.RUN).read_bytes())
        wall_alone = _time([*worker.COMMAND, "job", str(alone)])
        return {"in_sweep": _per_run(wall, list(clocks.values())), "alone": _per_run(wall_alone, [_clock(alone)])}


def _time(command: Sequence[str]) -> float:
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise UserError(f"The sweep did not finish:\n{done.stderr[-2000:]}")
    return time.perf_counter() - start


def _clock(folder: Path) -> Seconds:
    return (records.read(folder / records.RESULT) or {})["clock"]


def _per_run(wall: float, clocks: Sequence[Seconds]) -> Seconds:
    means = {part: statistics.fmean(clock[part] for clock in clocks) for part in (*_CLOCKED, "steady")}
    total = wall / len(clocks) - means.pop("steady")
    return {**means, "start_up_and_report": total - sum(means.values()), "total": total}


def _spread(values: Sequence[float]) -> Seconds:
    return {"median": statistics.median(values), "low": min(values), "high": max(values)}
