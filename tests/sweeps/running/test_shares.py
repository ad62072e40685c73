"""Dividing machines that exist only as descriptions. No GPU or TPU has confirmed these variables."""

import os
import types

import pytest
from hypothesis import given, strategies

from attnres_jax.base.errors import UserError
from attnres_jax.parallel import hosts
from sweeps.running import shares
from sweeps.running.shares import Machine, Share, divide
from sweeps.running.survey import Survey, _devices_per_chip


@pytest.fixture(autouse=True)
def plain_host(tmp_path, monkeypatch):
    for name in list(os.environ):
        if "_VISIBLE_" in name:
            monkeypatch.delenv(name)
    monkeypatch.setattr(shares, "_CONTROL_GROUP", tmp_path)
    monkeypatch.setattr(shares, "_PROCESSORS", tmp_path)
    monkeypatch.setattr(shares.psutil, "virtual_memory", lambda: types.SimpleNamespace(total=2**40))


def machine(platform, devices, cores=range(16), devices_per_chip=1):
    return Machine(platform, devices, devices_per_chip, list(cores))


def anything_fits(devices):
    pass


def visible(machine, jobs, variable):
    return [share.environment[variable] for share in machine.shares(jobs)]


@given(strategies.sets(strategies.integers(0, 99), min_size=2), strategies.data())
def test_cores_are_dealt_out_equally_from_those_that_the_process_has(cores, data):
    jobs = data.draw(strategies.integers(2, len(cores)))
    dealt = [share.cores for share in machine("cpu", 1, cores).shares(jobs)]
    assert [len(part) for part in dealt] == [len(cores) // jobs] * jobs
    assert len(set().union(*dealt) & cores) == len(cores) // jobs * jobs


def test_the_two_threads_of_a_physical_core_go_to_one_job(tmp_path, monkeypatch):
    for core in range(4):
        (topology := tmp_path / f"cpu{core}/topology").mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{core % 2},{core % 2 + 2}\n")
    monkeypatch.setattr(shares.hardware, "usable_cores", lambda: [0, 1, 2, 3])
    surveyed = Machine.surveyed(Survey(devices=1, platform="cpu", is_leader=True, results={}))
    assert [share.cores for share in surveyed.shares(2)] == [[0, 2], [1, 3]]


def test_gpus_are_dealt_out_from_those_that_the_user_left_visible(monkeypatch):
    assert visible(machine("cuda", 8), 3, "CUDA_VISIBLE_DEVICES") == ["0,1", "2,3", "4,5"]
    # CUDA stops reading the list at an entry that names no device.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7, 5,GPU-8932f937,2,-1,0")
    assert visible(machine("cuda", 4), 2, "CUDA_VISIBLE_DEVICES") == ["7,5", "GPU-8932f937,2"]
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "3,1")
    assert visible(machine("rocm", 2), 2, "HIP_VISIBLE_DEVICES") == ["3", "1"]
    monkeypatch.setenv("JAX_CUDA_VISIBLE_DEVICES", "1,2")
    with pytest.raises(UserError, match="JAX_CUDA_VISIBLE_DEVICES is set"):
        machine("cuda", 2).shares(2)


@pytest.mark.parametrize(("chips", "jobs"), [(2, 2), (4, 4), (4, 2), (8, 8), (8, 2)])
def test_a_jobs_block_of_tpu_chips_is_the_one_that_jaxs_own_tests_give_a_process(chips, jobs):
    runner = pytest.importorskip("jax._src.test_multiprocess")
    if not hasattr(runner, "_get_tpu_bounds"):
        pytest.skip("needs a JAX that keeps its table in a function")
    _, expected = runner._get_tpu_bounds(runner.hardware_utils.TpuVersion.v5e, chips, chips // jobs)
    assert visible(machine("tpu", chips), jobs, "TPU_CHIPS_PER_PROCESS_BOUNDS") == [expected] * jobs
    assert len(set(visible(machine("tpu", chips), jobs, "TPU_PROCESS_PORT"))) == jobs


def test_the_two_devices_of_a_tpu_chip_stay_together(monkeypatch):
    devices = [types.SimpleNamespace(coords=[x, y, 0]) for x in range(2) for y in range(2) for _ in range(2)]
    monkeypatch.setattr("jax.default_backend", lambda: "tpu")
    monkeypatch.setattr("jax.local_devices", lambda: devices)
    host = machine("tpu", 8, devices_per_chip=_devices_per_chip())
    assert visible(host, 4, "TPU_VISIBLE_CHIPS") == ["0", "1", "2", "3"] and host.devices_per_job(4) == 2
    with pytest.raises(UserError, match="only 4 TPU chips"):
        host.shares(8)
    with pytest.raises(UserError, match="cannot be given 2 of a host's 8 TPU chips"):
        machine("tpu", 8).shares(4)


@pytest.mark.parametrize(
    ("platform", "devices", "runs", "multiple", "jobs"),
    [
        ("cuda", 8, 100, 1, 8),
        ("cuda", 8, 100, 2, 4),
        ("cuda", 8, 100, 8, 1),
        ("cuda", 8, 5, 1, 4),
        ("tpu", 8, 5, 1, 2),
        ("metal", 2, 100, 1, 1),
        ("cpu", 1, 100, 1, 16),
        ("cpu", 1, 5, 1, 5),
        ("cpu", 8, 100, 4, 2),
    ],
)
def test_auto_takes_the_most_jobs_that_fit_and_leaves_no_accelerator_idle(platform, devices, runs, multiple, jobs):
    def check_fit(count):
        if count % multiple:
            raise UserError("no")

    assert len(divide(machine(platform, devices), "auto", runs, check_fit)) == jobs


def test_auto_keeps_to_a_containers_limits(tmp_path):
    (tmp_path / "cpu.max").write_text("max 100000\n")
    (tmp_path / "memory.max").write_text(f"{12 * 2**30}\n")
    assert len(divide(machine("cpu", 1), "auto", 100, anything_fits)) == 6
    (tmp_path / "cpu.max").write_text("250000 100000\n")
    assert len(divide(machine("cpu", 1), "auto", 100, anything_fits)) == 3
    (tmp_path / "memory.max").write_text(f"{2**30}\n")
    assert divide(machine("cpu", 1), "auto", 100, anything_fits) == [Share()]


def test_a_group_of_hosts_has_one_job(monkeypatch):
    monkeypatch.setenv(hosts.COORDINATOR, "127.0.0.1:1")
    assert divide(machine("cuda", 16), "auto", 100, anything_fits) == [Share()]
    with pytest.raises(UserError, match="Cannot run 2 jobs: a group of hosts trains one run at a time"):
        divide(machine("cuda", 16), 2, 100, anything_fits)
