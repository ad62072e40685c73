"""How the drivers of a group of hosts stay in step: the leader decides, and their workers pass that on."""

import time
from collections.abc import Callable
from typing import Any

import pydantic

from attnres_jax.base.errors import UserError
from attnres_jax.parallel import hosts
from sweeps.placement.machine import Share
from sweeps.process.stop_request import StopRequest
from sweeps.running import watchdog
from sweeps.running.probes import await_answer
from sweeps.running.protocol import Order
from sweeps.running.worker_process import WorkerProcess


class Group:
    """A driver's link to those of the other hosts. A machine on its own is its own leader, and needs no worker."""

    def __init__(self, stop: StopRequest) -> None:
        self.is_leader = True
        self._stop = stop
        self._worker: WorkerProcess | None = None

    def agree[T](self, kind: pydantic.TypeAdapter[T], decide: Callable[[], T]) -> T:
        """Calls `decide` on the leader alone, and returns its result on every host. All must call this together."""
        if not hosts.in_group():
            return decide()
        if self._worker is None:
            self._relay(None)  # JAX takes long to start, and a decision must not grow old meanwhile.
        decision = kind.dump_python(decide(), mode="json") if self.is_leader else None
        return kind.validate_python(self._relay(decision))

    def hand_over(self) -> WorkerProcess | None:
        """Gives up the worker, which has started JAX and has trained nothing. So a run costs only one start."""
        worker = self._worker
        self._worker = None
        return worker

    def close(self) -> None:
        """Lets the worker leave in order. A kill would abort those of the other hosts, perhaps before they answer."""
        worker = self.hand_over()
        if worker is None:
            return
        worker.ask_to_stop()
        deadline = time.monotonic() + watchdog.SECONDS_AFTER_STOP
        while worker.exit_status is None and time.monotonic() < deadline:
            WorkerProcess.wait_for_any([worker])
            worker.listen()
        worker.kill()

    def _relay(self, decision: Any) -> Any:
        self._worker = self._worker or WorkerProcess(Share())
        order = Order(kind="relay", subjects=[decision])
        answer = await_answer(self._worker, order, self._stop, watchdog.SECONDS_WHILE_TRAINING)
        if answer is None:
            raise UserError("A host of the group is gone or does not answer. Start the sweep again on all hosts.")
        return answer["decision"]
