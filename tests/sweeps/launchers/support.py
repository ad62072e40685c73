"""Stand-ins for the programs that launchers call."""

import json
import os
import sys

from typer.testing import CliRunner

from sweeps.cli import app
from tests.support.helpers import MICRO, write_yaml

AWKWARD = "it's a $(touch pwned) `name`; 100%"
RECORDER = """#!{python}
import json, os, sys
with open({log!r}, "a") as log:
    group = [os.environ.get("ATTNRES_" + name) for name in ("COORDINATOR", "PROCESS_ID")]
    print(json.dumps(group + sys.argv[1:]), file=log)
"""


def stand_in(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return {**os.environ, "PATH": f"{path.parent}:{os.environ['PATH']}"}


def recorder(path):
    log = path.with_suffix(".log")
    log.touch()
    env = stand_in(path, RECORDER.format(python=sys.executable, log=str(log)))
    return env, lambda: [json.loads(line) for line in log.read_text().splitlines()]


def attnres(*arguments, env=None):
    done = CliRunner().invoke(app, [str(argument) for argument in arguments], env=env, catch_exceptions=False)
    assert done.exit_code == 0, done.stderr
    return done


def study_file(tmp_path, **settings):
    return write_yaml(tmp_path / "study.yaml", {"base": MICRO, "sizes": ["a"], "variants": ["prenorm"]}, settings)
