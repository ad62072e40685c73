"""Leases on a disk, between real processes. Those in an object store are in end_to_end/test_object_store.py."""

import concurrent.futures
import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from attnres_jax.base.paths import write_text
from attnres_jax.records import leases
from attnres_jax.records.leases import HolderProcess, Lease
from tests.support.helpers import wait_for

# It takes the folder, and then runs each line of its stdin. It never renews unasked, so only a fence can stop it.
HOLDER = """
import pathlib, sys
from attnres_jax.base.paths import delete_tree, write_text
from attnres_jax.records import leases
from attnres_jax.records.checkpoints import Checkpoint
from attnres_jax.records.metrics import MetricsLine, append_metrics

folder = pathlib.Path(sys.argv[1])
leases.LEASE_SECONDS = float(sys.argv[2])
leases._RENEWALS_PER_LEASE = 1e-3
with leases.hold(folder) as is_ours:
    print(is_ours, flush=True)
    for line in sys.stdin:
        exec(line)
"""


@contextlib.contextmanager
def holder_of(folder, seconds=120):
    command = [sys.executable, "-c", HOLDER, folder, str(seconds)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        try:
            assert holder.stdout.readline() == "True\n"
            yield holder
        finally:
            holder.kill()


def can_hold(folder):
    with leases.hold(folder) as is_ours:
        return is_ours


def content(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def leave_lease(folder, until, **process):
    lease = Lease(owner="another", until=until, process=HolderProcess.current().model_copy(update=process))
    (folder / ".lock.1").write_text(lease.to_text())


def test_a_killed_holder_is_replaced_at_once_even_as_a_zombie(tmp_path):
    with holder_of(tmp_path) as holder:
        assert leases.is_held(tmp_path) and not can_hold(tmp_path)
        holder.kill()
        os.waitid(os.P_PID, holder.pid, os.WEXITED | os.WNOWAIT)
        assert psutil.Process(holder.pid).status() == psutil.STATUS_ZOMBIE
        assert not leases.is_held(tmp_path)
    assert not leases.is_held(tmp_path) and can_hold(tmp_path)


def test_a_later_process_with_the_holders_pid_is_not_the_holder(tmp_path):
    leave_lease(tmp_path, time.time() + 100)
    assert leases.is_held(tmp_path)
    leave_lease(tmp_path, time.time() + 100, started=HolderProcess.current().started - 60)
    assert can_hold(tmp_path)


@pytest.mark.parametrize("part", range(4), ids=["host", "boot", "container", "user"])
def test_a_pid_from_elsewhere_proves_nothing(tmp_path, part):
    scope = HolderProcess.current().scope.split(" ")
    scope[part] = "another"
    gone = {"scope": " ".join(scope), "pid": 2**22 + 1}
    leave_lease(tmp_path, time.time() + 100, **gone)
    assert not can_hold(tmp_path)
    leave_lease(tmp_path, time.time() - 1, **gone)
    assert can_hold(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        "write_text(folder / 'result.json', 'stale')",
        "append_metrics(folder, [MetricsLine(step=1, tokens=1)])",
        "delete_tree(folder / 'checkpoints')",
        "Checkpoint(folder / 'checkpoints/5').remove()",
    ],
)
def test_a_frozen_holder_that_was_replaced_changes_nothing_when_it_wakes(tmp_path, change):
    (tmp_path / "checkpoints/5").mkdir(parents=True)
    with holder_of(tmp_path, seconds=0.3) as holder:
        holder.send_signal(signal.SIGSTOP)
        with leases.wait_for(tmp_path):
            before = content(tmp_path)
            holder.send_signal(signal.SIGCONT)
            holder.communicate(change)
            assert holder.returncode == os.EX_TEMPFAIL and content(tmp_path) == before


def test_a_frozen_holder_that_nobody_replaced_goes_on(tmp_path, monkeypatch):
    with leases.hold(tmp_path):
        later = time.time() + 1000
        monkeypatch.setattr(time, "time", lambda: later)
        assert not leases.is_held(tmp_path)
        write_text(tmp_path / "result.json", "ours")
        assert leases.is_held(tmp_path)
    assert not leases.is_held(tmp_path)


def test_a_lease_is_renewed(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "_RENEWALS_PER_LEASE", 2400)
    with leases.hold(tmp_path):
        first = Lease.read_file(tmp_path / ".lock.1").until
        wait_for(lambda: Lease.read_file(tmp_path / ".lock.1").until > first, None, timeout=30)


def test_no_update_is_lost_between_rivals(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "_SECONDS_BETWEEN_TRIES", 0)
    counter = tmp_path / "counter"
    counter.write_text("0")

    def add_one(_):
        with leases.wait_for(tmp_path):
            count = int(counter.read_text())
            time.sleep(0.002)
            counter.write_text(str(count + 1))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(add_one, range(40)))
    assert counter.read_text() == "40"


def test_the_empty_lock_of_a_stored_folder_blocks_nothing_and_a_lease_being_written_does(tmp_path):
    (tmp_path / ".lock").touch()
    assert can_hold(tmp_path)
    (tmp_path / ".lock.2").touch()
    assert not can_hold(tmp_path)
    os.utime(tmp_path / ".lock.2", (0, time.time() - leases.LEASE_SECONDS))
    assert can_hold(tmp_path)


def test_a_damaged_lease_does_not_last_for_ever(tmp_path):
    leave_lease(tmp_path, 1000.0)
    path = tmp_path / ".lock.1"
    path.write_text(path.read_text().replace("1000.0", "1e30"))
    assert can_hold(tmp_path)


def test_looking_creates_nothing(tmp_path):
    assert not leases.is_held(tmp_path) and not leases.is_held(tmp_path / "absent")
    assert os.listdir(tmp_path) == []
