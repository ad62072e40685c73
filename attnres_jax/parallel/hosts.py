"""Several hosts as one group, on JAX's multi-controller runtime. Process 0 leads: it decides and writes.

A group is described by three environment variables, which child processes inherit. Without them there is
one host, and nothing looks for a cluster.
"""

import json
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from attnres_jax.base.errors import UserError

COORDINATOR = "ATTNRES_COORDINATOR"  # HOST:PORT of process 0, or `auto` to ask the cluster.
PROCESSES = "ATTNRES_PROCESSES"
PROCESS_ID = "ATTNRES_PROCESS_ID"


def in_group() -> bool:
    return bool(os.environ.get(COORDINATOR))


def group_options() -> dict[str, Any]:
    address = os.environ[COORDINATOR]
    if address == "auto":
        return {}
    host, _, port = address.rpartition(":")
    count, index = os.environ.get(PROCESSES, ""), os.environ.get(PROCESS_ID, "")
    if not (host and port.isdigit() and count.isdigit() and index.isdigit() and int(index) < int(count)):
        raise UserError(f"Set {COORDINATOR} to HOST:PORT, {PROCESSES} to their number, and {PROCESS_ID} from 0 up.")
    return {
        "coordinator_address": address,
        "num_processes": int(count),
        "process_id": int(index),
        "cluster_detection_method": "deactivate",
        "coordinator_bind_address": address if host in ("127.0.0.1", "localhost") else None,
    }


def join() -> None:
    """Waits for the other hosts. From here on JAX handles SIGTERM; see `preempted`."""
    if in_group():
        jax.distributed.initialize(**group_options())


def is_leader() -> bool:
    return jax.process_index() == 0


def from_leader(decide: Callable[[], Any]) -> Any:
    """Calls `decide` on the leader alone. Every host gets its JSON result, or its `UserError`."""
    if jax.process_count() == 1:
        return decide()
    message = {}
    try:
        message["value"] = decide() if is_leader() else None
    except UserError as error:
        message["error"] = str(error)
    payload = np.frombuffer(json.dumps(message).encode(), np.uint8)
    length = int(multihost_utils.broadcast_one_to_all(np.int32(len(payload))))
    received = multihost_utils.broadcast_one_to_all(np.resize(payload, length))
    message = json.loads(np.asarray(received, np.uint8).tobytes())
    if "error" in message:
        raise UserError(message["error"])
    return message["value"]


def preempted(step: int) -> bool:
    """True on all hosts at one and the same step, after SIGTERM to any. Call it at every step."""
    return multihost_utils.reached_preemption_sync_point(step)
