"""Dividing machines that exist only as descriptions. No GPU or TPU has confirmed these variables."""

import os
import types

import pytest
from hypothesis import given, strategies

from attnres_jax.base.errors import UserError
from sweeps.placement import machine as module
from sweeps.placement.machine import Machine
from sweeps.placement.shares import divide
from sweeps.placement.simulate import foresee
from sweeps.planning.layering import read_document
from sweeps.planning.study import load_study
from sweeps.running.survey import _devices_per_chip


@pytest.fixture(autouse=True)
def plain_host(tmp_path, monkeypatch):
    for name in list(os.environ):
        if "_VISIBLE_" in name:
            monkeypatch.delenv(name)
    monkeypatch.setattr(module, "_CONTROL_GROUP", tmp_path)
    monkeypatch.setattr(module, "_PROCESSORS", tmp_path)
    monkeypatch.setattr(module.psutil, "virtual_memory", lambda: types.SimpleNamespace(total=2**40))


def machine(platform, devices, cores=range(16), devices_per_chip=1):
    return Machine(platform, devices, devices_per_chip, list(cores))


def stages(runs, *settings):
    settings = ["sizes=[1x8]", "variants=[prenorm]", f"seeds={list(range(runs))}", *settings]
    return foresee(load_study(read_document("smoke", ["studies"]), settings), outcomes={})


def shares(machine, jobs):
    size = machine.units // jobs
    return [machine.share(range(job * size, (job + 1) * size)) for job in range(jobs)]


def visible(machine, jobs, variable):
    return [share.environment[variable] for share in shares(machine, jobs)]


@given(strategies.sets(strategies.integers(0, 99), min_size=2), strategies.data())
def test_cores_are_dealt_out_equally_from_those_that_the_process_has(cores, data):
    jobs = data.draw(strategies.integers(2, len(cores)))
    dealt = [share.cores for share in shares(machine("cpu", 1, cores), jobs)]
    assert [len(part) for part in dealt] == [len(cores) // jobs] * jobs
    assert len(set().union(*dealt) & cores) == len(cores) // jobs * jobs


def test_the_two_threads_of_a_physical_core_go_to_one_job(tmp_path, monkeypatch):
    for core in range(4):
        (topology := tmp_path / f"cpu{core}/topology").mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{core % 2},{core % 2 + 2}\n")
    monkeypatch.setattr(module.hardware, "usable_cores", lambda: [0, 1, 2, 3])
    surveyed = Machine.here("cpu", 1, 1, None, is_group=False)
    assert [share.cores for share in shares(surveyed, 2)] == [[0, 2], [1, 3]]


def test_gpus_are_dealt_out_from_those_that_the_user_left_visible(monkeypatch):
    assert visible(machine("cuda", 8), 3, "CUDA_VISIBLE_DEVICES") == ["0,1", "2,3", "4,5"]
    # CUDA stops reading the list at an entry that names no device.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7, 5,GPU-8932f937,2,-1,0")
    assert visible(machine("cuda", 4), 2, "CUDA_VISIBLE_DEVICES") == ["7,5", "GPU-8932f937,2"]
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "3,1")
    assert visible(machine("rocm", 2), 2, "HIP_VISIBLE_DEVICES") == ["3", "1"]
    monkeypatch.setenv("JAX_CUDA_VISIBLE_DEVICES", "1,2")
    with pytest.raises(UserError, match="JAX_CUDA_VISIBLE_DEVICES is set"):
        shares(machine("cuda", 2), 2)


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
    assert visible(host, 4, "TPU_VISIBLE_CHIPS") == ["0", "1", "2", "3"] and host.devices_in(1) == 2
    with pytest.raises(UserError, match="only 4 TPU chips"):
        divide(stages(1), host, 8)
    with pytest.raises(UserError, match="cannot be given 2 of a host's 8 TPU chips"):
        shares(machine("tpu", 8), 4)


@pytest.mark.parametrize(
    ("platform", "devices", "runs", "settings", "units"),
    [
        ("cuda", 8, 100, [], 1),
        ("cuda", 8, 100, ["mesh.fsdp=2"], 2),
        ("cuda", 8, 100, ["mesh.data=3"], 3),
        ("cuda", 8, 2, [], 4),
        ("cuda", 8, 3, [], 2),
        ("cuda", 8, 1, ["train.batch=2"], 2),
        ("tpu", 8, 100, ["mesh.fsdp=2"], 4),
        ("metal", 2, 100, [], 2),
        ("cpu", 1, 100, [], 1),
        ("cpu", 1, 5, [], 3),
        ("cpu", 8, 100, ["mesh.fsdp=4"], 4),
    ],
)
def test_auto_gives_a_run_few_devices_unless_others_would_idle(platform, devices, runs, settings, units):
    assert list(divide(stages(runs, *settings), machine(platform, devices), "auto").units.values()) == [units]


def test_auto_keeps_to_a_containers_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(module.hardware, "usable_cores", lambda: list(range(16)))

    def jobs():
        return divide(stages(100), Machine.here("cpu", 1, 1, None, is_group=False), "auto").most_jobs

    (tmp_path / "cpu.max").write_text("max 100000\n")
    (tmp_path / "memory.max").write_text(f"{12 * 2**30}\n")
    assert jobs() == 6
    (tmp_path / "cpu.max").write_text("250000 100000\n")
    assert jobs() == 3
    (tmp_path / "memory.max").write_text(f"{2**30}\n")
    assert jobs() == 1


def test_a_group_of_hosts_has_one_job():
    group = Machine("cuda", 16, is_group=True)
    assert list(divide(stages(100), group, "auto").units.values()) == [16]
    with pytest.raises(UserError, match="Cannot run 2 jobs: a group of hosts trains one run at a time"):
        divide(stages(100), group, 2)
