"""Drivers on a machine that fake workers pretend to have."""

import concurrent.futures
import json
import pathlib
import sys

from sweeps.folders.study_state import StudyState
from sweeps.planning.layering import read_document
from sweeps.planning.study import load_study
from sweeps.process.stop_request import StopRequest
from sweeps.running import protocol
from sweeps.running.driver import Driver
from tests.support.helpers import MICRO, SAMPLES, wait_for, write_yaml

FAKE_WORKER = (sys.executable, "-IS", str(pathlib.Path(__file__).with_name("fake_worker.py")))
SIZES = {"small": {"train": {"steps": 10}}, "large": {"train": {"steps": 100}}}
# The fake's loss is lowest at 0.02, so this grid has to grow twice.
TUNING = {"protocol": "equal", "lrs": [0.0025, 0.005, 0.01], "max_extensions": 3}


class Bench:
    """A study's folder, and a machine of four GPUs that fake workers pretend to have."""

    def __init__(self, tmp_path, monkeypatch):
        self.out = tmp_path / "out"
        self.stop = StopRequest()
        self._tmp_path = tmp_path
        self._monkeypatch = monkeypatch
        self._log = tmp_path / "log"
        self._log.touch()
        monkeypatch.setattr(protocol, "COMMAND", FAKE_WORKER)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setenv("JAX_PLATFORMS", "cuda")  # Only the fake workers see it.

    def driver(self, acts=None, platform="cuda", devices=4, memory=None, **settings):
        survey = {"platform": platform, "devices": devices, "memory": memory}
        plan = {"log": str(self._log), "acts": acts or {}, "survey": survey}
        self._monkeypatch.setenv("FAKE_WORKER", json.dumps(plan))
        corpus = {"base": {"data": {"corpus": str(SAMPLES / "store")}}}
        usual = {"base": MICRO, "variants": ["prenorm"], "sizes": settings.pop("sizes", SIZES), "jobs": 2}
        path = write_yaml(self._tmp_path / "study.yaml", usual, corpus, settings)
        return Driver(StudyState(load_study(read_document(str(path), ["studies"]), []), self.out), self.stop)

    def events(self, *kinds):
        events = [json.loads(line) for line in self._log.read_text().splitlines()]
        return [event for event in events if event["event"] in kinds]

    def started(self):
        return [event["name"] for event in self.events("start")]

    def stop_when_waiting(self, sweeper, workers):
        """Sweeps in a thread, asks for a stop once so many workers wait for it, and returns the error."""
        with concurrent.futures.ThreadPoolExecutor() as pool:
            sweeping = pool.submit(sweeper.sweep)
            wait_for(lambda: len(self.events("waits")) == workers or sweeping.done(), None)
            self.stop.request()
            return sweeping.exception()
