"""What `make lint` cannot see of the layers: which modules a command really loads."""

import subprocess
import sys

from tests.support.helpers import ROOT


def test_fitting_reporting_and_status_never_load_jax(tmp_path):
    script = f"""
import sys
from sweeps.cli import app
app(["fit", "paper", "--out", {str(tmp_path)!r}], standalone_mode=False)
app(["status", {str(ROOT / "tests/samples/format_1/study")!r}], standalone_mode=False)
assert not {{"jax", "flax"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    assert (tmp_path / "loss_vs_compute.pdf").exists()
