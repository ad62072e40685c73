"""Several hosts that work as one group, on JAX's multi-controller runtime.

Every host runs the same program. Process 0 is the leader: it makes the decisions and writes the files, and
`from_leader` tells the others what it found.

A group is described by three environment variables, which child processes inherit. Without them there is one host,
and nothing looks for a cluster.
"""

import json
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from attnres_jax.base.arithmetic import ceil_div
from attnres_jax.base.errors import UserError

COORDINATOR = "ATTNRES_COORDINATOR"  # HOST:PORT of process 0, or `auto`.
PROCESSES = "ATTNRES_PROCESSES"  # How many processes the group has.
PROCESS_ID = "ATTNRES_PROCESS_ID"  # The number of this process, from 0.

# The coordinator's port where we choose it. A TPU pod's firewall can block JAX's own 8482 (jax-ml/jax#35905).
PORT = 8476

_LOOPBACK = ("127.0.0.1", "localhost")


def in_group() -> bool:
    """Tells whether the environment makes this process one of a group. A group of one is none."""
    return bool(os.environ.get(COORDINATOR)) and os.environ.get(PROCESSES) != "1"


def asks_cluster() -> bool:
    """Tells whether the coordinator is `auto`, which leaves it to JAX to learn the group from the cluster."""
    return os.environ.get(COORDINATOR) == "auto"


def group_options() -> dict[str, Any]:
    """Returns the arguments of `jax.distributed.initialize` for the group that the environment describes."""
    if asks_cluster():
        return _slurm_options()
    address = os.environ[COORDINATOR]
    count = os.environ.get(PROCESSES, "")
    index = os.environ.get(PROCESS_ID, "")

    host, _, port = address.rpartition(":")
    is_address = host != "" and port.isdigit()
    is_member = count.isdigit() and index.isdigit() and int(index) < int(count)
    if not (is_address and is_member):
        raise UserError(f"Set {COORDINATOR} to HOST:PORT, {PROCESSES} to their number, and {PROCESS_ID} from 0 up.")

    return {
        "coordinator_address": address,
        "num_processes": int(count),
        "process_id": int(index),
        "cluster_detection_method": "deactivate",
        # By default JAX listens on every interface, which a group on one machine has no need for.
        "coordinator_bind_address": address if host in _LOOPBACK else None,
    }


def join() -> None:
    """Waits for the other hosts of the group, if there is one. From then on JAX handles SIGTERM; see `preempted`."""
    if in_group():
        jax.distributed.initialize(**group_options())


def is_leader() -> bool:
    """Tells whether this is the process that decides and writes. A process on its own always is."""
    return jax.process_index() == 0


def from_leader(decide: Callable[[], Any]) -> Any:
    """Calls `decide` on the leader alone, and returns its result on every host. All hosts must call this together.

    The result travels as JSON, so it must consist of plain values. If `decide` raises a `UserError`, every host does.
    """
    if jax.process_count() == 1:
        return decide()

    outcome = {}
    if is_leader():
        try:
            outcome["value"] = decide()
        except UserError as error:
            outcome["error"] = str(error)

    outcome = json.loads(_broadcast(json.dumps(outcome).encode()))
    if "error" in outcome:
        raise UserError(outcome["error"])
    return outcome["value"]


def from_all(value: Any) -> list[Any]:
    """Returns every host's `value`, by process number. It must be plain values. All hosts must call this together."""
    if jax.process_count() == 1:
        return [value]
    data = np.frombuffer(json.dumps(value).encode(), np.uint8)
    lengths = multihost_utils.process_allgather(np.int32(len(data)))
    rows = multihost_utils.process_allgather(np.resize(data, int(lengths.max())))
    return [json.loads(row[:length].tobytes()) for row, length in zip(rows, lengths, strict=True)]


def preempted(step: int) -> bool:
    """Returns True on all hosts at one and the same step, once any of them has had SIGTERM. Call it at every step."""
    return multihost_utils.reached_preemption_sync_point(step)


def _slurm_options() -> dict[str, Any]:
    """Under Slurm, JAX would give each process one GPU, however few processes a node has."""
    visible = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    if not visible or "SLURM_LOCALID" not in os.environ or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return {}
    is_bound_by_slurm = len(visible) < int(os.environ.get("SLURM_GPUS_ON_NODE", len(visible)))
    if is_bound_by_slurm:
        return {"local_device_ids": list(range(len(visible)))}
    tasks_per_node = ceil_div(int(os.environ["SLURM_NTASKS"]), int(os.environ["SLURM_STEP_NUM_NODES"]))
    each = max(len(visible) // tasks_per_node, 1)
    first = int(os.environ["SLURM_LOCALID"]) * each % len(visible)
    return {"local_device_ids": list(range(first, first + each))}


def _broadcast(data: bytes) -> bytes:
    # A broadcast needs an array of the same shape on every host, so the length goes first.
    length = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
    buffer = np.resize(np.frombuffer(data, np.uint8), length)
    received = multihost_utils.broadcast_one_to_all(buffer)
    return np.asarray(received, np.uint8).tobytes()
