import psutil
import pytest

from tests.sweeps.running.bench import Bench


@pytest.fixture
def bench(tmp_path, monkeypatch):
    bench = Bench(tmp_path, monkeypatch)
    yield bench
    assert not any(psutil.pid_exists(event["pid"]) for event in bench.events("start")), "A worker was left behind."
