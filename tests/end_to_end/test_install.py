"""Installing as users do: with `make`, and from the wheel into an environment of their own."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.helpers import ROOT, read_json

PACKAGES = ("attnres_jax", "experiments", "sweeps", "analysis")
UV = (sys.executable, "-m", "uv")
OLDEST_JAX = "0.11.2"
# The part of the suite that runs on it: Kimi Linear against the oracle, sharding, the kernels, and stored runs.
ON_THE_OLDEST_JAX = [
    "tests/release/test_formats.py",
    "tests/attnres_jax/residuals/test_scheme_contract.py::test_matches_the_oracle_on_kimi_linear",
    "tests/attnres_jax/residuals/two_phase/test_operators.py::test_each_back_end_gives_the_formula_and_its_gradient",
    "tests/attnres_jax/training/test_sharding.py",
]


def make_venv(tmp_path):
    environment = {"PATH": str(tmp_path), "HOME": str(tmp_path)}
    command = [shutil.which("sh"), ROOT / "scripts/make-venv.sh", tmp_path / "venv"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_set_up_passes_over_a_broken_shim_or_says_what_to_install(tmp_path):
    (tmp_path / "python3.12").write_text("#!/bin/sh\nexit 127\n")
    (tmp_path / "python3.12").chmod(0o755)
    done = make_venv(tmp_path)
    assert done.returncode == 1 and "needs Python 3.12" in done.stderr
    (tmp_path / "python3").symlink_to(os.path.realpath(sys.executable))
    assert make_venv(tmp_path).returncode == 0
    assert (tmp_path / "venv/bin/pip").exists()


def run(*command, cwd):
    """The checkout stays off the path, so that only what was installed can be found."""
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for package in PACKAGES:
        shutil.copytree(ROOT / package, source / package)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run(*UV, "build", "--wheel", "--python", sys.executable, cwd=source)
    (built,) = source.glob("dist/*.whl")
    return built


class Environment:
    """An empty virtual environment beside an empty working folder."""

    def __init__(self, folder):
        run(*UV, "venv", "--python", sys.executable, "venv", cwd=folder)
        self.bin = folder / "venv/bin"
        self.work = folder / "work"
        self.work.mkdir()

    def run(self, program, *arguments):
        return run(self.bin / program, *arguments, cwd=self.work)

    def install(self, *requirements):
        run(*UV, "pip", "install", "--python", self.bin / "python", *requirements, cwd=self.work)

    def sweep_smoke(self, *options):
        """Returns the report's numbers."""
        assert str(self.bin.parent) in self.run("python", "-c", "import sweeps; print(sweeps.__file__)")
        self.run("attnres", "sweep", "smoke", "--out", "out", *options)
        assert (self.work / "out/report/index.html").exists()
        return read_json(self.work / "out/report/fit.json")


@pytest.mark.slow
def test_smoke_runs_from_the_wheel_with_the_newest_dependencies(wheel, tmp_path):
    environment = Environment(tmp_path)
    environment.install(wheel)
    assert environment.sweep_smoke()["multipliers"]["block"]["value"] > 0
    assert "paper" in environment.run("attnres", "fit", "paper", "--json")


@pytest.mark.slow
def test_the_jax_of_accelerator_images_is_kept_and_trains(wheel, tmp_path):
    environment = Environment(tmp_path)
    environment.install(f"jax=={OLDEST_JAX}")
    environment.install(wheel, "beartype", "hypothesis", "pytest")
    assert list(environment.sweep_smoke("--set=sizes=[1x8]", "--set=seeds=[0, 1]")["gaps"]) == ["block"]
    for result in environment.work.glob("out/runs/*/result.json"):
        assert read_json(result)["versions"]["jax"] == OLDEST_JAX
    run(environment.bin / "pytest", "-p", "no:cacheprovider", "-m", "not slow", *ON_THE_OLDEST_JAX, cwd=ROOT)
