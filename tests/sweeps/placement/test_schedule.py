"""`attnres plan --devices`."""

import functools
import itertools
import json

import pytest
from typer.testing import CliRunner

from attnres_jax.base.errors import UserError
from sweeps.cli import app
from sweeps.placement.plan import make_plan
from sweeps.planning.layering import read_document
from tests.analysis import invented
from tests.support.helpers import SAMPLES


@functools.cache
def plan(source, devices, *assignments, **options):
    return make_plan(read_document(source, ["studies", "runs"]), assignments, devices=devices, **options)


@pytest.mark.parametrize(("study", "devices", "least"), [("paper", 256, 0.92), ("gpu", 8, 0.85)])
def test_the_presets_fill_their_machines(study, devices, least):
    planned = plan(study, devices)
    slots = planned.schedule.slots
    assert planned.occupancy >= least and all(slot.is_likely_to_fit for slot in slots)
    assert sum(slot.kind == "run" for slot in slots) == len(planned.runs)
    assert sum(slot.kind == "trial" for slot in slots) >= len(planned.trials)

    for one, other in itertools.combinations(slots, 2):
        if (one.size, one.kind) == (other.size, other.kind):
            assert (one.devices, one.mesh, one.accumulate) == (other.devices, other.mesh, other.accumulate)
        share_devices = max(one.first_device, other.first_device) < min(
            one.first_device + one.devices, other.first_device + other.devices
        )
        assert one.end_hours <= other.start_hours or one.worker != other.worker or not share_devices


def test_three_variants_train_side_by_side_and_wait_for_their_tuning():
    slots = plan("gpu", 8).schedule.slots
    runs = {slot.size: slot for slot in slots if slot.kind == "run"}
    assert {slot.devices for slot in slots} == {2}
    assert runs["85M"].start_hours >= max(slot.end_hours for slot in slots if slot.kind == "trial")


def test_time_and_occupancy_of_a_case_that_can_be_worked_out_by_hand():
    # Three equal runs on two jobs of 4 devices, with 6 real rows of 8: two rounds, one of them half empty.
    settings = ["sizes=[1x8]", "variants=[prenorm]", "seeds=[0, 1, 2]", "train.batch=6", "jobs=2"]
    planned = plan("smoke", 8, *settings, chip="h100")
    one_run = planned.runs[0].flops * (8 / 6) / (4 * 0.95**2 * 0.48 * 989e12) / 3600
    assert planned.schedule.hours == pytest.approx(2 * one_run)
    assert planned.occupancy == pytest.approx(3 / 4 * 6 / 8)


def test_with_a_folder_only_what_it_lacks_is_counted(sample_study, sample_run):
    def missing(*options):
        command = ["plan", str(SAMPLES / "study.yaml"), "--devices=2", "--json", f"--out={sample_study}", *options]
        return json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)

    nothing = missing()
    assert (nothing["runs"], nothing["total_flops"], nothing["occupancy"]) == ([], 0, None)
    (sample_run / "result.json").unlink()
    (sample_run / "checkpoints/90").rename(sample_run / "checkpoints/30")
    some = missing()
    (run,) = some["runs"]
    assert (run["size"], run["variant"]) == ("long", "block")
    assert some["total_flops"] == pytest.approx(run["flops"] * 2 / 3)
    assert len(missing("--set=seeds=[0, 1]")["schedule"]["slots"]) == 1 + 6


@pytest.mark.parametrize(
    ("source", "devices", "assignments", "options", "message"),
    [
        ("smoke", 0, [], {}, "--devices must be between 1"),
        ("smoke", 2, ["jobs=3"], {}, "Cannot run 3 jobs"),
        ("smoke", 2, ["mesh.fsdp=4"], {}, "needs 4 devices, but there are 2"),
        ("smoke", 2, [], {"chip": "h10"}, "Did you mean 'h100'"),
        ("kimi_48b", 2, [], {}, "No run's weights and optimizer fit"),
    ],
)
def test_what_cannot_be_placed_gets_one_message(source, devices, assignments, options, message):
    with pytest.raises(UserError, match=message):
        plan(source, devices, *assignments, **options)


def test_the_printed_plan_says_that_it_is_an_estimate():
    shown = CliRunner().invoke(app, ["plan", "smoke", "--devices=4"], catch_exceptions=False).stdout
    assert "Who runs where" in shown and "This is an estimate." in " ".join(shown.split())


def test_the_paper_has_one_cost_from_its_own_backbones_utilisation():
    planned = plan("paper", 8, chip="h100")
    assert (planned.schedule.utilisation, planned.schedule.utilisation_basis) == (pytest.approx(0.30), "backbone")
    assert planned.to_json()["device_hours"] == 8 * planned.schedule.hours
    at_full_occupancy = planned.total_flops / (0.30 * 989e12) / 3600
    assert 5_000 < at_full_occupancy < planned.device_hours < at_full_occupancy / 0.95**3 / 0.95
    assert "GPU-hours" not in planned.description


@pytest.mark.parametrize(
    ("options", "share", "basis"),
    [
        (["--chip=h100"], 0.2, "pilot"),
        (["--chip=v5p"], 0.48, "backbone"),
        (["--chip=h100", "--utilisation=0.5"], 0.5, "stated"),
    ],
)
def test_a_pilot_gives_the_utilisation_of_its_largest_size_on_its_own_chip(tmp_path, options, share, basis):
    pilot = invented.InventedStudy(tmp_path)
    for size, reached in (("s", 0.1), ("m", 0.2)):
        seconds = 6.0 * 20 * invented.PARAMS[size] ** 2 / (reached * 989e12)
        pilot.add("prenorm", size, 0, 2.0, device="NVIDIA H100 80GB HBM3", seconds=seconds)
    command = ["plan", "smoke", "--devices=1", "--json", f"--pilot={pilot.write()}", *options]
    schedule = json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)["schedule"]
    assert (schedule["utilisation"], schedule["utilisation_basis"]) == (pytest.approx(share), basis)


def test_a_folder_that_a_sweep_takes_for_empty_lacks_everything(tmp_path):
    (tmp_path / ".compiled").mkdir()
    study = read_document(str(SAMPLES / "study.yaml"), [])
    assert len(make_plan(study, folder=tmp_path).runs) == 6
    (tmp_path / "notes.txt").touch()
    with pytest.raises(UserError, match="not the folder of a study"):
        make_plan(study, folder=tmp_path)
