"""Locks on a file system. Those in an object store are in end_to_end/test_object_store.py."""

import fcntl
import os
import subprocess
import sys
import threading

import pytest

from sweeps.folders import locks

HOLDER = """
import pathlib, sys
from sweeps.folders import locks

with locks.lock(pathlib.Path(sys.argv[1])) as is_held:
    print(is_held, flush=True)
    sys.stdin.read()
"""


def can_lock(folder):
    with locks.lock(folder) as is_held:
        return is_held


def test_a_lock_excludes_other_processes_and_dies_with_its_own(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline() == "True\n"
        assert locks.is_locked(tmp_path) and not can_lock(tmp_path)
        holder.kill()
    assert not locks.is_locked(tmp_path) and can_lock(tmp_path)


def test_it_and_the_plain_flock_of_the_first_release_exclude_each_other(tmp_path):
    with (tmp_path / ".lock").open("a") as released:
        with locks.lock(tmp_path), pytest.raises(BlockingIOError):
            fcntl.flock(released, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The file was opened before our lock came and went, so this also shows that it was not replaced.
        fcntl.flock(released, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert locks.is_locked(tmp_path) and not can_lock(tmp_path)
    assert os.listdir(tmp_path) == [".lock"]


def test_a_probe_creates_nothing_and_opens_nothing_for_writing(tmp_path, monkeypatch):
    assert not locks.is_locked(tmp_path) and not locks.is_locked(tmp_path / "absent")
    assert os.listdir(tmp_path) == []

    # Permissions would not stop root, so this looks at how the file was opened.
    (tmp_path / ".lock").touch()
    modes = []
    monkeypatch.setattr(fcntl, "flock", lambda file, _: modes.append(fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE))
    assert not locks.is_locked(tmp_path)
    assert modes == [os.O_RDONLY]


def test_a_probe_is_not_taken_for_a_running_run(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_SECONDS_TO_OUTWAIT_A_PROBE", 30)  # However busy the machine is.
    with (tmp_path / ".lock").open("a+") as probe:
        fcntl.flock(probe, fcntl.LOCK_SH)
        assert not locks.is_locked(tmp_path)
        threading.Timer(0.05, fcntl.flock, [probe, fcntl.LOCK_UN]).start()
        assert can_lock(tmp_path)
