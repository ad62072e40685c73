import subprocess
import sys

import pytest

from tests.support.helpers import ROOT


@pytest.mark.slow
def test_the_annotated_shapes_are_the_real_ones():
    command = [sys.executable, "-m", "tests.support.checked_shapes"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
