"""Real sweeps that share a folder, on a file system whose `flock` keeps nobody out."""

import contextlib
import os
import subprocess

import pytest

from tests.support.helpers import ATTNRES, MICRO, SAMPLES, read_json, write_yaml

# Python runs this in every process, the workers included. It notes each result that is written.
SITE = """
import fcntl, sys
fcntl.flock = fcntl.lockf = lambda *_: None

def note_result(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("/result.json"):
        with open({log!r}, "a") as log:
            log.write(str(arguments[1]) + "\\n")

sys.addaudithook(note_result)
"""


@pytest.mark.slow
def test_three_sweeps_train_every_run_once(tmp_path):
    log = tmp_path / "results_written"
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(SITE.format(log=str(log)))
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    settings = {"base": MICRO, "variants": ["prenorm"], "sizes": ["a"], "seeds": [0, 1, 2, 3], "report": "ablation"}
    study = write_yaml(tmp_path / "study.yaml", settings, {"base": {"data": {"corpus": str(SAMPLES / "store")}}})
    out = tmp_path / "out"

    command = [*ATTNRES, "sweep", study, "--out", out, "--jobs=1"]
    with contextlib.ExitStack() as running:
        sweeps = [subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}) for _ in range(3)]
        for sweep in sweeps:
            running.callback(sweep.kill)
        assert [sweep.wait(600) for sweep in sweeps] == [0, 0, 0]

    results = sorted(out.glob("runs/*/result.json"))
    assert len(results) == 4 and sorted(log.read_text().splitlines()) == [str(result) for result in results]
    assert [read_json(result)["resumed_from_step"] for result in results] == [0] * 4
    assert not list(out.glob(".lock-sweep-*"))
