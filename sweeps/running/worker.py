"""The processes that touch a device, on behalf of a driver or a scheduler.

python -m sweeps.worker child DESCRIPTOR            trains the runs ordered on stdin, until stdin closes
python -m sweeps.worker job RUN_FOLDER [FOLDER...]  trains what its run.json describes; the others are on its trunk
python -m sweeps.worker survey STUDY_FOLDER         prints the devices, and the results that the leading host sees
python -m sweeps.worker check -                     checks the plugins' schemes of the runs whose settings are on stdin
python -m sweeps.worker fingerprint -               prints what the tiny models that are described on stdin compute

The slow imports stand inside the functions. They must wait until the signal handlers are set, or Ctrl-C would end
them with a traceback.
"""

import contextlib
import io
import json
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator

from attnres_jax.base.messages import note
from attnres_jax.base.paths import locate
from attnres_jax.records.status import Status
from sweeps.process.startup import outlive_terminal, spare_the_collector
from sweeps.process.stop_request import StoppedError, StopRequest
from sweeps.running.protocol import Order, Reply, as_line

# -P keeps the working directory off the path, where a user's own `analysis` could shadow ours.
COMMAND = (sys.executable, "-P", "-m", "sweeps.worker")

# Exit statuses. A worker that was stopped exits with that of its `StopRequest`.
DONE = 0
FAILED = 1
DISK_FULL = 74
BUSY = os.EX_TEMPFAIL  # A process that loses its lease ends with this too.
HUNG = 76

_SECONDS_BETWEEN_REPLIES = 0.25


def main(mode: str, argument: str, *trunk_folders: str) -> int:
    """Does the work of one of the modes above, and returns the exit status."""
    outlive_terminal()
    stop = StopRequest.from_signals()
    spare_the_collector()

    from attnres_jax.parallel import runtime
    from attnres_jax.records.code import source_hash
    from attnres_jax.training.fingerprint import Probe, take_fingerprints
    from sweeps.process.resource_errors import DiskFullError
    from sweeps.running.plugin_check import Verdict
    from sweeps.running.probes import print_answer
    from sweeps.running.revisions import Fingerprints
    from sweeps.running.survey import Survey

    runtime.configure()
    if mode == "survey":
        print_answer(Survey.take(locate(argument)))
        return DONE
    if mode == "check":
        print_answer(Verdict.reach(json.load(sys.stdin)))
        return DONE
    if mode == "fingerprint":
        print_answer(Fingerprints(fingerprints=take_fingerprints([Probe(*probe) for probe in json.load(sys.stdin)])))
        return DONE
    try:
        if mode == "job":
            return _train(Order(folder=argument, trunk_folders=list(trunk_folders)), source_hash(), stop, _say_hung)
        return _serve_driver(int(argument), source_hash(), stop)
    except DiskFullError as error:
        if mode == "job":  # A driver says it once for all its workers.
            note(f"error: {error}")
        return DISK_FULL


def _say_hung(description: str) -> int:
    note(description)
    return HUNG


def _serve_driver(reply_descriptor: int, loaded_source: str, stop: StopRequest) -> int:
    """Trains the runs that a driver orders, and tells it how far they are."""
    import jax

    from attnres_jax.base.progress import Bar
    from attnres_jax.parallel import hosts

    driver = _Driver(reply_descriptor)
    Bar.listener = driver.tell_progress
    for order in _orders(stop):
        with stop.telling(driver.tell_step):
            status = _train(order, loaded_source, stop, lambda _: HUNG, driver.tell_already_done)
        # Runs on a CPU are short, and share the imports and programs. An accelerator's memory starts clean for each.
        is_reusable = jax.default_backend() == "cpu" and not hosts.in_group()
        if status != DONE or stop() or not is_reusable:
            return status
        driver.tell_ready()
    return stop.exit_status


class _Driver:
    """The driver as its worker sees it. Steps may be far too frequent to tell it of each one."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._descriptor = descriptor
        self._text: str | None = None
        self._next_reply_time = 0.0

    def tell_progress(self, step: int, text: str) -> None:
        self._text = text

    def tell_step(self, step: int) -> None:
        if time.monotonic() >= self._next_reply_time:
            self._next_reply_time = time.monotonic() + _SECONDS_BETWEEN_REPLIES
            self._send(Reply(step=step, text=self._text))

    def tell_already_done(self) -> None:
        self._send(Reply(was_already_done=True))

    def tell_ready(self) -> None:
        self._text = None
        self._next_reply_time = 0.0
        self._send(Reply(is_ready=True))

    def _send(self, reply: Reply) -> None:
        with contextlib.suppress(BrokenPipeError):  # The driver has died, and the run still has to save.
            os.write(self._descriptor, as_line(reply))


def _orders(stop: StopRequest) -> Iterator[Order]:
    """Yields the orders on stdin. When the driver closes it, as it also does by dying, that asks for a stop."""
    lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def watch_stdin() -> None:
        # Unbuffered: a thread that holds the lock of sys.stdin would abort the interpreter's exit.
        for line in io.FileIO(sys.stdin.fileno(), closefd=False):
            lines.put(line)
        stop.request()
        lines.put(None)

    threading.Thread(target=watch_stdin, daemon=True).start()
    while True:
        line = lines.get()
        if line is None:
            return
        yield Order.model_validate(json.loads(line))


def _train(
    order: Order,
    loaded_source: str,
    stop: StopRequest,
    farewell: Callable[[str], int],
    if_already_done: Callable[[], None] | None = None,
) -> int:
    """Trains the run that a folder announces, and returns an exit status. `farewell` is for `ending_if_hung`."""
    from attnres_jax.records.run import RunRecord
    from sweeps.folders import run_files
    from sweeps.running.execution import BusyError, execute
    from sweeps.running.leader import record_from_leader
    from sweeps.running.revisions import check_unedited
    from sweeps.running.watchdog import ending_if_hung

    folder = locate(order.folder)
    record = record_from_leader(RunRecord, lambda: run_files.read_announcement(folder))
    run = run_files.plan_announced_run(record, folder)
    try:
        check_unedited(run, folder, loaded_source, stop)
        with ending_if_hung(run, folder, stop, farewell):
            ending = execute(run, folder, stop, [locate(other) for other in order.trunk_folders])
    except BusyError:
        return BUSY
    except StoppedError:
        return stop.exit_status
    if ending.was_already_done and if_already_done is not None:
        if_already_done()
    return FAILED if ending.result.status == Status.FAILED else DONE
