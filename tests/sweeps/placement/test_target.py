"""The real TPU compiler, with no TPU."""

import importlib.util
import json

import pytest

from attnres_jax.base.errors import UserError
from sweeps.placement.target import parse_slice, slice_devices
from tests.support.helpers import attnres, write_yaml

needs_libtpu = pytest.mark.skipif(importlib.util.find_spec("libtpu") is None, reason="needs the tpu extra")
KIMI = {
    "variant": "block",
    "model": {"backbone": "kimi_linear", "blocks": 2, "width": 256, "heads": 2, "mlp_width": 128, "dtype": "bfloat16"},
    "data": {"context": 256},
    "train": {"batch": 16, "steps": 1000},
}


def plan(source, target, *settings):
    done = attnres("plan", source, "--target", target, "--json", *(f"--set={one}" for one in settings))
    return json.loads(done.stdout)["runs"][0]


@pytest.mark.slow
@needs_libtpu
def test_a_small_model_compiles_with_real_kernels(tmp_path):
    run = plan(
        write_yaml(tmp_path / "run.yaml", KIMI), "v5e-8", "model.kimi.experts=8", "mesh.expert=2", "mesh.tensor=2"
    )
    found = run["target"]
    assert found["fits"] and found["state_bytes"] < found["bytes_per_chip"] < 2**30
    assert found["kernels"]["splash"] >= 2 and found["kernels"]["ragged"] >= 3
    assert found["chip_hours"] == pytest.approx(run["flops"] / (0.30 * 197e12) / 3600)


@pytest.mark.slow
@needs_libtpu
def test_a_pipeline_reports_its_traffic_and_bubble():
    found = plan("tiny", "v4-8", "model.blocks=2", "mesh.stage=2", "pipeline.microbatches=4")["target"]
    assert found["fits"] and found["mesh"]["data"] == 2
    # Five ticks, both ways, of two rows of 32 tokens of 32 floats.
    assert found["pipeline"] == {
        "tensors_per_tick": 1,
        "bytes_per_chip_and_step": 2 * 5 * 2 * 32 * 32 * 4,
        "bubble": 0.2,
    }


@pytest.mark.slow
@needs_libtpu
@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        (["model.mlp_width=100000000", "mesh.fsdp=1"], "mesh.fsdp"),
        (["train.batch=4194304", "train.accumulate=1"], "train.accumulate"),
    ],
)
def test_what_does_not_fit_gets_advice(settings, advice):
    found = plan("tiny", "v5e-4", "model.blocks=1", *settings)["target"]
    assert not found["fits"] and advice in found["advice"]


@pytest.mark.parametrize("target", ["v5e-7", "v5e-2", "v5e-0", "v4-4", "v3-8", "v5e", "v5e-512", "v5p-96", "v5p-9"])
def test_an_unknown_slice_is_refused(target):
    with pytest.raises(UserError, match="as in v5e-256"):
        slice_devices(target)


@pytest.mark.parametrize(
    ("target", "sides"),
    [
        ("v5e-1", (1, 1)),
        ("v5litepod-32", (4, 8)),
        ("v4-32", (2, 2, 4)),
        ("v5p-128", (4, 4, 4)),
        ("v5p-384", (4, 4, 12)),
        ("v5p-512", (4, 8, 8)),
        ("v5p-12288", (16, 16, 24)),
        ("tpu7x-16", (2, 2, 2)),
    ],
)
def test_a_slice_has_the_topology_that_cloud_tpu_lists(target, sides):
    assert parse_slice(target).sides == sides
