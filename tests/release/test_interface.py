"""A program written against the first release must keep working. Add samples; never change or remake these."""

import functools
import importlib.util
import pkgutil
import subprocess
import sys
import tomllib

import pytest
from typer.testing import CliRunner

from sweeps.cli.application import app
from sweeps.planning.layering import read_document
from sweeps.planning.study import load_study
from tests.support import interface
from tests.support.helpers import ROOT, read_json, write_yaml

RELEASE = ROOT / "tests/samples/release_1"
RELEASED = read_json(RELEASE / "interface.json")
FIRST_LOSSES = read_json(RELEASE / "first_losses.json")
JSON_KEYS = read_json(RELEASE / "json_keys.json")
FOR_A_TPU = {"plan target", "bench target"}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")


def assert_accepts_the_same_calls(now, released):
    """Parameters may be added if they are optional and take no released one's position."""
    positional = [parameter for parameter in released if parameter[1] in POSITIONAL]
    assert now[: len(positional)] == positional
    assert [parameter for parameter in released if parameter not in now] == []
    added = [parameter for parameter in now if parameter not in released]
    assert [name for name, kind, default in added if default is None and not kind.startswith("VAR_")] == []


@pytest.mark.parametrize("path", RELEASED["python"])
def test_a_released_name_is_still_there_and_takes_the_same_arguments(path):
    module, _, name = path.rpartition(".")
    thing = pkgutil.resolve_name(f"{module}:{name}")
    if "." not in module:
        assert name in sys.modules[module].__all__
    now = interface.describe(thing)
    for member, released in RELEASED["python"][path].items():
        assert member in now
        if released is not None:
            assert_accepts_the_same_calls(now[member], released)


commands_now = functools.cache(interface.commands)


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_released_command_takes_the_same_arguments(command):
    now = commands_now()[command]
    for name, released in RELEASED["commands"][command].items():
        # An argument that took one value may come to take several.
        assert now[name] in (released, released | {"many": True}), name
    added = now.keys() - RELEASED["commands"][command].keys()
    assert [name for name in added if now[name]["required"]] == []


def test_installed_scripts_and_queued_jobs_find_their_entry_points(tmp_path):
    script = "import sys; from sweeps.cli import main; sys.exit(main())"
    done = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True, check=True)
    assert "sweep" in done.stdout
    command = [sys.executable, "-P", "-m", "sweeps.worker", "survey", tmp_path]
    assert '"devices": 1' in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_version_is_that_of_the_package():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert CliRunner().invoke(app, ["--version"]).stdout == f"{declared}\n"


def lost_keys(now, outputs):
    lost = {name: set(JSON_KEYS[name]) - set(now[name]) for name in outputs}
    # These runs are too short for a verdict in time, so `wall_clock` is null and has no keys of its own.
    lost = {name: {key for key in keys if "wall_clock." not in key} for name, keys in lost.items()}
    return {name: keys for name, keys in lost.items() if keys}


@pytest.mark.slow
def test_every_released_key_is_still_printed_and_stored(tmp_path):
    assert lost_keys(interface.json_keys(tmp_path), JSON_KEYS.keys() - FOR_A_TPU) == {}


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("libtpu") is None, reason="needs the tpu extra")
def test_every_released_key_is_still_printed_for_a_tpu(tmp_path):
    assert lost_keys(interface.target_keys(tmp_path), FOR_A_TPU) == {}


def as_released(schemes):
    """Returns the variants of a study, each with the values that its changed defaults had."""
    changed = {"highway": {"residual": {"total_gate": None}}}
    return {scheme: changed.get(scheme, {}) for scheme in schemes}


def test_every_scheme_has_its_released_identity_on_both_backbones(tmp_path):
    study = interface.EVERY_SCHEME | {"variants": as_released(interface.SCHEMES)}
    path = write_yaml(tmp_path / "study.yaml", study)
    runs = load_study(read_document(str(path), ["studies"]), []).reported_runs()
    assert len(runs) == 26
    for run in runs:
        assert run.identity == FIRST_LOSSES[run.config.size][run.config.variant]["identity"], run.name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backbone", "schemes"),
    # Kimi Linear takes half a minute a scheme to compile. The contract suite holds the others to the oracle on it.
    [("dense", interface.SCHEMES), ("kimi_linear", ["prenorm", "block", "full"])],
    ids=["dense", "kimi_linear"],
)
def test_the_first_steps_have_their_released_losses(backbone, schemes, tmp_path):
    """The samples are exact only on the processor and at the optimisation level of XLA that recorded them."""
    now = interface.first_losses(tmp_path, backbone, as_released(schemes))
    for scheme in schemes:
        assert now[scheme]["losses"] == pytest.approx(FIRST_LOSSES[backbone][scheme]["losses"], rel=1e-4), scheme
