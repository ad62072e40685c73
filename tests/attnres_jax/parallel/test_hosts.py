"""How a group is read from the environment. Nothing here connects; tests/end_to_end/test_hosts.py runs real groups."""

import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.parallel import hosts


def describe_group(monkeypatch, coordinator, processes, process_id):
    monkeypatch.setenv(hosts.COORDINATOR, coordinator)
    monkeypatch.setenv(hosts.PROCESSES, processes)
    monkeypatch.setenv(hosts.PROCESS_ID, process_id)


def test_a_group_on_one_machine_stays_on_loopback_and_looks_for_no_cluster(monkeypatch):
    describe_group(monkeypatch, "127.0.0.1:8476", "2", "1")
    assert hosts.group_options() == {
        "coordinator_address": "127.0.0.1:8476",
        "coordinator_bind_address": "127.0.0.1:8476",
        "num_processes": 2,
        "process_id": 1,
        "cluster_detection_method": "deactivate",
    }


@pytest.mark.parametrize(
    ("coordinator", "processes", "process_id"),
    [("127.0.0.1", "2", "0"), (":8476", "2", "0"), ("127.0.0.1:8476", "", "0"), ("127.0.0.1:8476", "2", "2")],
    ids=["no port", "no host", "no count", "id too high"],
)
def test_a_badly_described_group_is_refused(coordinator, processes, process_id, monkeypatch):
    describe_group(monkeypatch, coordinator, processes, process_id)
    with pytest.raises(UserError, match="HOST:PORT"):
        hosts.group_options()


@pytest.mark.parametrize(
    ("tasks", "local_id", "visible", "expected"),
    [(2, 0, 8, list(range(8))), (4, 1, 8, [4, 5, 6, 7]), (16, 3, 8, [3]), (8, 3, 2, [0, 1])],
    ids=["a task per node", "two per node", "a task per GPU", "bound by Slurm"],
)
def test_under_slurm_the_tasks_of_a_node_use_all_its_gpus(monkeypatch, tasks, local_id, visible, expected):
    from jax._src.clusters import ClusterEnv

    variables = {"JOB_ID": 1, "STEP_NODELIST": "localhost", "STEP_NUM_NODES": 2, "GPUS_ON_NODE": 8, "PROCID": 0}
    for name, value in (variables | {"NTASKS": tasks, "LOCALID": local_id}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(visible))))
    monkeypatch.setenv(hosts.COORDINATOR, "auto")
    # JAX's own detection, which for Slurm only reads those variables.
    given = hosts.group_options().get("local_device_ids")
    *_, local_devices = ClusterEnv.auto_detect_unset_distributed_params(None, None, None, given, "slurm", None)
    assert local_devices == expected


def test_a_group_of_one_is_no_group(monkeypatch):
    describe_group(monkeypatch, "127.0.0.1:8476", "1", "0")
    assert not hosts.in_group()
