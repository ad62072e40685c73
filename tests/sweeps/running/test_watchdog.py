"""The watchdog on a clock of the test's own. test_driver.py has it end real processes."""

import os
import types

import pytest

from sweeps.running import watchdog


class Watched:
    def __init__(self, folder, monkeypatch):
        self.now = 0.0
        self.cpu_seconds = 0.0
        process = types.SimpleNamespace(cpu_times=lambda: self.cpu_seconds)
        monkeypatch.setattr(watchdog, "time", types.SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(watchdog.psutil, "Process", lambda pid: process)
        run = types.SimpleNamespace(account=types.SimpleNamespace(total_params=0))
        self.watchdog = watchdog.Watchdog(run, folder, os.getpid())

    def survives(self, minutes, is_busy=True, each_minute=lambda: None):
        for _ in range(minutes):
            self.now += 60
            self.cpu_seconds += 60 * is_busy
            each_minute()
            if self.watchdog.has_run_out(is_stopping=False):
                return False
        return True


@pytest.fixture
def watched(tmp_path, monkeypatch):
    return Watched(tmp_path, monkeypatch)


def test_a_run_may_compile_for_hours_but_not_stay_frozen_before_its_first_step(watched):
    assert watched.survives(600)
    assert not watched.survives(25, is_busy=False)


def test_after_the_first_step_a_busy_core_is_no_sign_of_life(watched):
    watched.watchdog.saw_step()
    assert watched.survives(15)
    assert not watched.survives(10)


def test_a_run_may_save_for_hours(watched, tmp_path):
    watched.watchdog.saw_step()
    assert watched.survives(600, each_minute=lambda: (tmp_path / str(watched.now)).write_text("weights"))


def test_slow_steps_earn_a_longer_silence(watched):
    watched.watchdog.saw_step()
    watched.now += 600
    watched.watchdog.saw_step()
    assert watched.survives(115)
    assert not watched.survives(30)


def test_a_night_in_which_the_whole_job_was_suspended_is_no_hang(watched):
    watched.watchdog.saw_step()
    assert watched.survives(5)
    watched.now += 36_000
    assert watched.survives(5)
