"""A short version of `scripts/soak.py`."""

import re
import subprocess
import sys

import pytest

from tests.support.helpers import ROOT


@pytest.mark.slow
def test_killed_and_damaged_sweeps_end_on_the_undisturbed_losses():
    command = [sys.executable, ROOT / "scripts/soak.py", "--kills=2", "--damages=1", "--seed=0"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert sum(map(int, re.findall(r"^(\d+) kills of", done.stdout, re.MULTILINE))) == 2
    assert sum(map(int, re.findall(r"^(\d+) damaged sweeps", done.stdout, re.MULTILINE))) == 1
