"""Probes: what a driver, which must not start a JAX backend itself, learns from a short-lived worker.

They are in `survey.py`, `plugin_check.py`, `revisions.py` and `scoring.py`.
"""

import math
import time
from collections.abc import Mapping
from typing import Any

from attnres_jax.base.errors import UserError
from attnres_jax.parallel import hosts
from attnres_jax.records.files import Record
from sweeps.placement.machine import Share
from sweeps.process.stop_request import StoppedError, StopRequest
from sweeps.running import watchdog
from sweeps.running.protocol import Order
from sweeps.running.worker_process import WorkerProcess


def ask_worker[R: Record](
    kind: type[R],
    order: Order,
    stop: StopRequest,
    failure: str,
    environment: Mapping[str, str] | None = None,
    seconds: float = math.inf,
) -> R:
    """Starts a worker for one order, and returns its answer.

    Args:
        kind: The type of the answer.
        order: The probe.
        stop: Ends the worker, which has nothing to save.
        failure: How the message starts if the worker gives no answer.
        environment: Variables that the worker gets in place of ours.
        seconds: How long it may take.

    Raises:
        StoppedError: `stop` asked for it.
        UserError: The worker gave no answer.
    """
    printed: list[str] = []
    worker = WorkerProcess(Share(environment=environment or {}), on_output=printed.append)
    try:
        answer = await_answer(worker, order, stop, seconds)
    finally:
        worker.kill()
    if answer is not None:
        return kind.model_validate(answer)

    lines = [line for line in printed if line.strip()]
    cause = lines[-1].removeprefix("error: ") if lines else "no message"
    if worker.exit_status is None:
        cause = f"no answer within {seconds:.0f} s"
    elif worker.exit_status < 0 and not lines:
        cause = f"its process was killed by signal {-worker.exit_status}"
    raise UserError(f"{failure}: {cause}")


def await_answer(worker: WorkerProcess, order: Order, stop: StopRequest, seconds: float) -> dict[str, Any] | None:
    """Gives an order, and waits for up to `seconds` until the worker is ready again or has exited."""
    answer = None
    is_ready = False
    deadline = time.monotonic() + seconds
    # The other hosts of a group wait for this worker, so after a stop it still gets some time.
    grace = watchdog.SECONDS_AFTER_STOP if hosts.in_group() else 0.0
    worker.send(order)
    while worker.exit_status is None and not is_ready and time.monotonic() < deadline:
        WorkerProcess.wait_for_any([worker])
        for reply in worker.listen():
            answer = reply.answer
            is_ready = reply.is_ready
        if stop():
            deadline = min(deadline, time.monotonic() + grace)
    if stop():
        raise StoppedError
    return answer
