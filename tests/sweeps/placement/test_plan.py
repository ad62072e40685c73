import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from analysis.power import Noise, forecast, pilot_noise
from attnres_jax.base.errors import UserError
from sweeps.cli import app
from tests.support.helpers import MICRO, SAMPLES, read_json, write_yaml

PILOT = SAMPLES / "study"


def plan(*arguments):
    done = CliRunner().invoke(app, ["plan", str(SAMPLES / "study.yaml"), *arguments], catch_exceptions=False)
    assert done.exit_code == 0
    return done.stdout


def test_the_json_holds_the_facts_that_the_release_stored_for_the_same_runs():
    stored = read_json(SAMPLES / "study/study.json")["runs"]
    expected = [{key: value for key, value in run.items() if key != "folder"} for run in stored]
    tokens = read_json(SAMPLES / "store/store.json")["tokens"]
    held_out = {"held_out_tokens": tokens["validation"], "held_out_share": tokens["validation"] / sum(tokens.values())}
    expected = [run | {"mixing_count": "declared"} | held_out for run in expected]
    total_flops = sum(run["flops"] for run in stored)
    found = plan("--json", "--set=description=Words.")
    assert found == json.dumps({"runs": expected, "trials": [], "total_flops": total_flops}, indent=2) + "\n"


def test_the_plan_says_how_much_is_held_out(tmp_path):
    (tmp_path / "a.txt").write_text("a" * 1000)
    assert "Held out for validation: 51 tokens, 5.1% of the corpus." in plan(f"--set=data.corpus={tmp_path}")


def test_trials_are_counted_in_the_cost():
    tuning = "--set=tuning={protocol: baseline, lrs: [0.01, 0.02, 0.04]}"
    stored = read_json(SAMPLES / "study/study.json")["runs"]
    flops = sum(run["flops"] * (5 if run["variant"] == "prenorm" else 1) for run in stored)
    fixed = "--set=optimizer.queries.lr_scale=1"
    assert json.loads(plan("--json", tuning, fixed))["total_flops"] == pytest.approx(flops)
    text = plan(tuning, fixed, "--set=description=Words.")
    assert text.startswith(f"6 runs and at least 12 LR trials: {flops:.3g} FLOPs") and "\nWords.\n" in text


@pytest.mark.slow
def test_a_stated_noise_or_a_pilot_says_what_the_study_could_detect():
    flops = [run["flops"] for run in read_json(SAMPLES / "study/study.json")["runs"] if run["variant"] == "prenorm"]
    for option, noise in (("--noise=0.005", Noise.stated(0.005)), (f"--pilot={PILOT}", pilot_noise(PILOT))):
        expected = forecast(noise, flops, seeds=4, comparisons=1)
        assert json.loads(plan("--json", option, "--set=seeds=[0,1,2,3]"))["forecast"] == expected.to_json()
    assert expected.describe() in " ".join(plan(option, "--set=seeds=[0,1,2,3]").split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--noise=0.01", "--pilot=anywhere"], "not both"),
        (["--noise=0.01", "--set=variants=[block]"], "one variant"),
    ],
)
def test_a_forecast_that_makes_no_sense_is_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        plan(*arguments)


@pytest.mark.slow
def test_planning_and_importing_the_driver_start_no_backend(tmp_path):
    study = {"base": MICRO, "sizes": ["a"], "variants": ["mhc", "block", "denseformer"]}
    script = f"""
import sweeps.running.sweep
from jax._src import xla_bridge
from sweeps.cli import app

app(["plan", "kimi_48b"], standalone_mode=False)
app(["plan", {str(write_yaml(tmp_path / "study.yaml", study))!r}, "--json"], standalone_mode=False)
assert not xla_bridge.backends_are_initialized()
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
