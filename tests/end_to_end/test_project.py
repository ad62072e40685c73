"""The shape of the codebase. `make lint` checks its layers and its docstrings."""

import inspect
import subprocess
import sys

import pytest

import analysis
import attnres_jax
from tests.support.helpers import ROOT


@pytest.mark.parametrize("package", ["attnres_jax", "experiments", "sweeps", "analysis"])
def test_a_package_shows_its_design_in_folders(package):
    loose = [file.name for file in (ROOT / package).glob("*.py") if not file.name.startswith("__")]
    assert len(loose) <= 8


@pytest.mark.parametrize("package", [attnres_jax, analysis])
def test_every_exported_name_and_member_is_explained(package):
    for name in package.__all__:
        exported = getattr(package, name)
        assert exported.__doc__, name
        for member_name, member in vars(exported).items():
            if not member_name.startswith("_") and (inspect.isroutine(member) or isinstance(member, property)):
                assert member.__doc__, f"{name}.{member_name}"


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
