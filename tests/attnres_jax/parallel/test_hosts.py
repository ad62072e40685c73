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
