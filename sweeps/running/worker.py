"""The processes that touch a device, on behalf of a driver or a scheduler.

python -m sweeps.worker child DESCRIPTOR     trains the run folders named on stdin, until stdin closes
python -m sweeps.worker job RUN_FOLDER       trains what its run.json describes
python -m sweeps.worker survey STUDY_FOLDER  prints the devices, and the results that the leading host sees

The slow imports stand inside the functions. They must wait until the signal handlers are set, or Ctrl-C would end
them with a traceback.
"""

import io
import json
import os
import queue
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from attnres_jax.base.paths import locate
from attnres_jax.records.status import Status
from sweeps.running.startup import spare_the_collector
from sweeps.running.stopping import StoppedError, StopRequest

# -P keeps the working directory off the path, where a user's own `analysis` could shadow ours.
COMMAND = (sys.executable, "-P", "-m", "sweeps.worker")

# Exit statuses. A worker that was stopped exits with that of its `StopRequest`.
DONE = 0
FAILED = 1
BUSY = 75


def main(mode: str, argument: str) -> int:
    """Does the work of one of the three modes above, and returns the exit status."""
    stop = StopRequest.from_signals()
    spare_the_collector()

    from attnres_jax.parallel import runtime
    from sweeps.running.survey import Survey

    runtime.configure()
    if mode == "survey":
        Survey.take(locate(argument)).print()
        return DONE
    if mode == "job":
        return _train(locate(argument), stop)
    return _serve_driver(int(argument), stop)


def _serve_driver(reply_descriptor: int, stop: StopRequest) -> int:
    """Trains the runs that a driver's `Child` orders, and writes a byte after each if it will take another."""
    import jax

    from attnres_jax.parallel import hosts

    for folder in _orders(stop):
        status = _train(folder, stop)
        # Runs on a CPU are short, and share the imports and programs. An accelerator's memory starts clean for each.
        is_reusable = jax.default_backend() == "cpu" and not hosts.in_group()
        if status != DONE or stop() or not is_reusable:
            return status
        os.write(reply_descriptor, b".")
    return stop.exit_status


def _orders(stop: StopRequest) -> Iterator[Path]:
    """Yields the folders named on stdin. When the driver closes it, as it also does by dying, that asks for a stop."""
    orders: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def watch_stdin() -> None:
        # Unbuffered: a thread that holds the lock of sys.stdin would abort the interpreter's exit.
        for line in io.FileIO(sys.stdin.fileno(), closefd=False):
            orders.put(line)
        stop.request()
        orders.put(None)

    threading.Thread(target=watch_stdin, daemon=True).start()
    while True:
        order = orders.get()
        if order is None:
            return
        yield locate(json.loads(order))


def _train(folder: Path, stop: StopRequest) -> int:
    """Trains the run that `folder` announces, and returns an exit status."""
    from attnres_jax.records.run import RunRecord
    from sweeps.running import run_files
    from sweeps.running.execution import BusyError, execute
    from sweeps.running.leader import record_from_leader

    record = record_from_leader(RunRecord, lambda: run_files.read_announcement(folder))
    run = run_files.plan_announced_run(record, folder)
    try:
        ending = execute(run, folder, stop)
    except BusyError:
        return BUSY
    except StoppedError:
        return stop.exit_status
    return FAILED if ending.result.status == Status.FAILED else DONE
