"""The worker: the process that touches a device, on behalf of a driver or a scheduler.

python -m sweeps.worker child DESCRIPTOR            serves the orders on stdin, as `running/protocol.py` describes
python -m sweeps.worker job RUN_FOLDER [FOLDER...]  trains what its run.json describes; the others are on its trunk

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
from typing import TYPE_CHECKING

from attnres_jax.base.buckets import naming_refusals
from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import note
from attnres_jax.base.paths import locate
from attnres_jax.records.files import Record
from sweeps.process.startup import outlive_terminal, spare_the_collector
from sweeps.process.stop_request import StoppedError, StopRequest
from sweeps.running.protocol import BUSY, DISK_FULL, DONE, FAILED, HUNG, Ending, Order, Relayed, Reply, as_line

if TYPE_CHECKING:
    from sweeps.planning.runs import Run

_SECONDS_BETWEEN_REPLIES = 0.25


def main(mode: str, argument: str, *trunk_folders: str) -> int:
    """Does the work of one of the modes above, and returns the exit status."""
    outlive_terminal()
    stop = StopRequest.from_signals()
    spare_the_collector()
    driver = None if mode == "job" else _Driver(int(argument), stop)

    from attnres_jax.parallel import runtime
    from attnres_jax.records.code import source_hash
    from sweeps.process.resource_errors import DiskFullError

    runtime.configure()
    loaded_source = source_hash()
    try:
        if driver is not None:
            return _serve(driver, loaded_source, stop)
        return _do_job(Order(kind="train", folder=argument, trunk_folders=list(trunk_folders)), loaded_source, stop)
    except StoppedError:
        return stop.exit_status
    except DiskFullError as error:
        if driver is None:  # A driver says it once for all its workers.
            note(f"error: {error}")
        return DISK_FULL


class _Driver:
    """The driver as its worker sees it. When it closes stdin, as it also does by dying, that asks for a stop."""

    def __init__(self, reply_descriptor: int, stop: StopRequest) -> None:
        os.set_inheritable(reply_descriptor, False)
        self._descriptor = reply_descriptor
        self._pid = os.getppid()
        self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._text: str | None = None
        self._next_reply_time = 0.0
        threading.Thread(target=self._read_stdin, args=(stop,), daemon=True).start()

    def is_alive(self) -> bool:
        return os.getppid() == self._pid

    def orders(self) -> Iterator[Order]:
        while line := self._lines.get():
            yield Order.model_validate(json.loads(line))

    def tell_progress(self, step: int, text: str) -> None:
        self._text = text

    def tell_step(self, step: int) -> None:
        """Steps may be far too frequent to tell of each one."""
        if time.monotonic() >= self._next_reply_time:
            self._next_reply_time = time.monotonic() + _SECONDS_BETWEEN_REPLIES
            self._send(Reply(step=step, text=self._text))

    def answer(self, answer: Record, is_ready: bool = False) -> None:
        self._text = None
        self._next_reply_time = 0.0
        self._send(Reply(answer=answer.to_json(), is_ready=is_ready))

    def _send(self, reply: Reply) -> None:
        # The driver may have died, and the run still has to save.
        with contextlib.suppress(BrokenPipeError), open(self._descriptor, "wb", closefd=False) as pipe:
            pipe.write(as_line(reply))

    def _read_stdin(self, stop: StopRequest) -> None:
        # Unbuffered: a thread that holds the lock of sys.stdin would abort the interpreter's exit.
        for line in io.FileIO(sys.stdin.fileno(), closefd=False):
            self._lines.put(line)
        stop.request()
        self._lines.put(None)


def _serve(driver: _Driver, loaded_source: str, stop: StopRequest) -> int:
    import jax

    from attnres_jax.base.progress import Bar
    from attnres_jax.parallel import hosts

    Bar.listener = driver.tell_progress
    for order in driver.orders():
        if order.kind == "relay":
            driver.answer(Relayed(decision=hosts.from_leader(order.subjects.pop)), is_ready=True)
            continue
        if order.kind != "train":
            driver.answer(_probe(order))
            return DONE
        with stop.telling(driver.tell_step):
            ending = _train(_announced_run(order, loaded_source, stop), order, stop, driver.is_alive)
        if ending is None:
            return BUSY
        # Runs on a CPU are short, and share the imports and programs. An accelerator's memory starts clean for each.
        is_reusable = jax.default_backend() == "cpu" and not hosts.in_group()
        is_ready = is_reusable and ending.result.is_done and not stop()
        driver.answer(ending, is_ready)
        if not is_ready:
            return DONE
    return stop.exit_status


def _probe(order: Order) -> Record:
    from attnres_jax.training.fingerprint import Probe, take_fingerprints
    from sweeps.running.plugin_check import CheckResult
    from sweeps.running.revisions import Fingerprints
    from sweeps.running.scoring import Scored
    from sweeps.running.survey import Survey

    if order.kind == "survey":
        return Survey.take()
    if order.kind == "check":
        return CheckResult.of(order.subjects)
    if order.kind == "score":
        return Scored.of(order.subjects)
    return Fingerprints(fingerprints=take_fingerprints([Probe(*probe) for probe in order.subjects]))


def _do_job(order: Order, loaded_source: str, stop: StopRequest) -> int:
    """Does what a driver would for one run, and returns the exit status."""
    from attnres_jax.parallel import hosts
    from sweeps.folders.run_claim import GIVEN_UP, Claim, claim_run, launch_time, withdraw_attempt
    from sweeps.running.single_run import record_from_leader

    run = _announced_run(order, loaded_source, stop)
    folder = locate(order.folder)
    claim = record_from_leader(Claim, lambda: claim_run(run, folder, since=launch_time() or time.time()))
    if claim.outcome is not None and not claim.outcome.is_done:
        raise UserError(f"{run.name} was {GIVEN_UP}.")
    if claim.reservation is None:
        return BUSY if claim.outcome is None else DONE
    try:
        ending = _train(run, order.model_copy(update={"reservation": claim.reservation}), stop, lambda: False)
    except StoppedError:
        if hosts.is_leader():
            withdraw_attempt(folder)
        raise
    return BUSY if ending is None else DONE if ending.result.is_done else FAILED


def _announced_run(order: Order, loaded_source: str, stop: StopRequest) -> "Run":
    from attnres_jax.records.run import RunRecord
    from sweeps.folders import run_files
    from sweeps.running.revisions import check_unedited
    from sweeps.running.single_run import record_from_leader

    folder = locate(order.folder)
    record = record_from_leader(RunRecord, lambda: run_files.read_announcement(folder))
    run = run_files.plan_announced_run(record, folder)
    check_unedited(run, folder, loaded_source, stop)
    return run


def _train(run: "Run", order: Order, stop: StopRequest, has_driver: Callable[[], bool]) -> Ending | None:
    """Returns None if another process has the run."""
    from sweeps.running.single_run import BusyError, execute
    from sweeps.running.watchdog import ending_if_hung

    folder = locate(order.folder)
    try:
        with ending_if_hung(run, folder, stop, _say_hung, has_driver):
            return execute(run, folder, stop, [locate(other) for other in order.trunk_folders], order.reservation)
    except BusyError:
        return None


def _say_hung(description: str) -> int:
    note(description)
    return HUNG


if __name__ == "__main__":
    try:
        with naming_refusals():
            sys.exit(main(*sys.argv[1:]))
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
