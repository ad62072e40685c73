"""The layering of the packages, the set-up script, and the wheel."""

import ast
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from analysis.sources.names import SCHEMES
from attnres_jax.residuals.registry import BUILT_IN
from tests.support.helpers import ROOT, read_json

MAY_IMPORT = {
    "attnres_jax": ("attnres_jax",),
    "experiments": ("experiments", "attnres_jax"),
    "analysis": ("analysis", "attnres_jax.records"),
    "sweeps": ("sweeps", "experiments", "attnres_jax", "analysis"),
}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_go_one_way(package):
    ours = [
        (path, name)
        for path in (ROOT / package).rglob("*.py")
        for name in imported_names(path)
        if name.split(".")[0] in MAY_IMPORT
    ]
    assert ours
    assert [(path, name) for path, name in ours if not name.startswith(MAY_IMPORT[package])] == []


def test_fitting_and_reporting_never_load_jax(tmp_path):
    script = (
        "import sys; from sweeps.cli import app; import sweeps.cli.status;"
        f"app(['fit', 'paper', '--out', {str(tmp_path)!r}], standalone_mode=False);"
        "assert not {'jax', 'flax'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    assert (tmp_path / "loss_vs_compute.pdf").exists()


def test_analysis_knows_the_name_of_every_scheme():
    assert set(SCHEMES) == set(BUILT_IN)


def make_venv(tmp_path):
    environment = {"PATH": str(tmp_path), "HOME": str(tmp_path)}
    command = [shutil.which("sh"), ROOT / "scripts/make-venv.sh", tmp_path / "venv"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_set_up_passes_over_a_broken_shim_or_says_what_to_install(tmp_path):
    (tmp_path / "python3.12").write_text("#!/bin/sh\nexit 127\n")
    (tmp_path / "python3.12").chmod(0o755)
    done = make_venv(tmp_path)
    assert done.returncode == 1 and "needs Python 3.12" in done.stderr
    (tmp_path / "python3").symlink_to(os.path.realpath(sys.executable))
    assert make_venv(tmp_path).returncode == 0
    assert (tmp_path / "venv/bin/pip").exists()


@pytest.mark.slow
def test_smoke_runs_from_the_wheel_in_an_empty_folder(tmp_path):
    def run(*command, **options):
        return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout

    for package in MAY_IMPORT:
        shutil.copytree(ROOT / package, tmp_path / "source" / package)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, tmp_path / "source")
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    run(python, "-m", "pip", "install", "--no-deps", "--no-index", *tmp_path.glob("*.whl"))
    # Borrows our dependencies. A folder named in a .pth file does not bring its editable installs along.
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    (empty := tmp_path / "empty").mkdir()
    assert str(site) in run(python, "-c", "import sweeps; print(sweeps.__file__)", cwd=empty)
    run(tmp_path / "venv/bin/attnres", "sweep", "smoke", "--out", "out", cwd=empty)
    assert read_json(empty / "out/report/fit.json")["multipliers"]["block"]["value"] > 0
    assert "1.239" in run(tmp_path / "venv/bin/attnres", "fit", "paper", cwd=empty)
