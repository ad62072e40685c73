"""`attnres design`, held against `attnres plan`."""

import dataclasses
import json
import re
import resource

import pytest
from hypothesis import given, strategies
from typer.testing import CliRunner

from attnres_jax.base.errors import UserError
from sweeps.cli import app
from sweeps.placement.plan import make_plan
from sweeps.planning.design import ACCELERATOR, Ladder
from sweeps.planning.layering import read_document
from sweeps.planning.yaml_files import parse_yaml
from tests.support.helpers import ROOT, attnres
from tests.support.marks import slow


def design(out, *options):
    return CliRunner().invoke(app, ["design", "--out", str(out), *map(str, options)], catch_exceptions=False)


@pytest.mark.parametrize(
    ("hours", "chip", "devices"), [(20, "h100", 1), slow(200, "h100", 8), slow(20_000, "h100", 256), slow(2e4, "l4", 1)]
)
def test_the_plan_fills_the_budget_and_every_run_fits(tmp_path, hours, chip, devices):
    printed = design(tmp_path / "study.yaml", "--hours", hours, "--chip", chip, "--devices", devices).stdout
    plan = make_plan(read_document(str(tmp_path / "study.yaml"), []), devices=devices, chip=chip)
    assert 0.75 <= plan.device_hours / hours <= 1
    assert all(slot.is_likely_to_fit for slot in plan.schedule.slots)
    assert len({run.size for run in plan.runs}) == 5 and len(plan.runs) == 5 * 2 * 3
    assert min(run.steps for run in plan.runs) > 1000
    needed = re.search(r"needs ([\d.]+)B tokens", " ".join(printed.split()))
    assert float(needed[1]) == pytest.approx(max(run.tokens for run in plan.runs) / 1e9, rel=0.01)
    assert "to detect a multiplier of" in " ".join(printed.split())


@given(strategies.integers(6, 200))
def test_any_ladder_has_five_rising_widths_up_to_its_largest(heads):
    ladder = Ladder(ACCELERATOR, ["prenorm", "no"], ["a b.py"], "corpus", 64 * heads, 20, seeds=3)
    assert ladder.widths == sorted(set(ladder.widths)) and ladder.widths[-1] == 64 * heads
    assert ladder.rough_flops < dataclasses.replace(ladder, largest_width=64 * (heads + 1)).rough_flops


def test_any_name_stays_text():
    ladder = Ladder(ACCELERATOR, ["prenorm", "no"], ["a: b.py"], "corpus", 768, 20, seeds=3)
    study = parse_yaml(ladder.text("1e3", "Line one.\n  # Line two."), "")
    assert (study["name"], study["variants"], study["base"]["plugins"]) == ("1e3", ["prenorm", "no"], ["a: b.py"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--hours 0.01 --chip h100", r"buy one untuned run of each variant at 5x128, 6x192\. The least .* takes 0\.3"),
        ("--hours 1e-6 --chip h100", "buy not one pair of runs"),
        ("--hours nan --chip h100", "--hours must be above 0"),
        ("--hours 1 --chip h1000", "Did you mean 'h100'"),
        ("--hours 1 --chip h100 --devices 0", "--devices must be"),
        ("--hours 1 --chip h100 --variant blok", "unknown residual scheme 'blok'"),
        ("--hours 1 --chip h100 --variant prenorm", "name a scheme"),
    ],
)
def test_bad_input_names_its_cause_and_writes_nothing(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        design(tmp_path / "study.yaml", *options.split())
    assert not list(tmp_path.iterdir())


def test_a_file_is_never_replaced(tmp_path):
    (tmp_path / "study.yaml").write_text("mine")
    with pytest.raises(UserError, match="may hold your edits"):
        design(tmp_path / "study.yaml", "--hours", 20, "--chip", "h100")
    assert (tmp_path / "study.yaml").read_text() == "mine"


@pytest.mark.slow
def test_a_design_for_this_cpu_finds_its_plugin_and_its_corpus(tmp_path):
    plugin = ["--plugin", ROOT / "examples/own_scheme.py", "--variant", "embedding_skip"]
    attnres("design", "--hours", 1, "--chip", "cpu", *plugin, "--out", tmp_path / "deep/study.yaml")
    plan = make_plan(read_document(str(tmp_path / "deep/study.yaml"), []))
    assert {run.variant for run in plan.runs} == {"prenorm", "embedding_skip"} and max(
        run.epochs for run in plan.runs
    ) < 1


@pytest.mark.slow
def test_a_plan_for_this_cpu_is_near_the_time_that_its_run_takes(tmp_path):
    run = ["tiny", "--set=variant=prenorm", "--set=model.blocks=1", "--set=train.steps=1500"]
    planned = json.loads(attnres("plan", *run, "--chip=cpu", "--json").stdout)
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    attnres("train", *run, "--out", tmp_path)
    spent = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])
    assert spent / 4 < 3600 * planned["cpu_hours"] < 4 * spent


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("smoke --devices 2", "leave out --devices"),
        ("smoke --utilisation 0.3", "leave out --devices"),
        ("smoke --target h100-1", "leave out --devices"),
        slow("gpu", "A step of 11M prenorm .* is too large to time on a CPU"),
    ],
)
def test_a_plan_for_this_cpu_refuses_what_it_cannot_time(options, message):
    refused = attnres("plan", *options.split(), "--chip=cpu", expect=2)
    assert re.search(message, " ".join(refused.stderr.split()))
