"""The kernels inside a whole model: under sharding, and lowered for the devices that they were written for."""

import functools
import importlib.util
import re

import numpy as np
import pytest

from attnres_jax.parallel.mesh import make_mesh, mesh_shape
from attnres_jax.residuals import dispatch
from attnres_jax.residuals.attnres import BlockSettings
from attnres_jax.residuals.two_phase import loop
from attnres_jax.training.program import Program
from sweeps.placement.target import slice_devices
from tests.support.helpers import (
    assert_trees_close,
    loss_and_gradient,
    make_config,
    make_program,
    random_batch,
    random_weights,
)

# The least that runs both phases: the second block's three sites share two sources.
KERNEL_MODEL = {"variant": "block", "model": {"blocks": 3, "width": 128}, "residual.sublayers_per_block": 3}
KERNELS = {"depth_attend", "depth_attend_backward", "depth_merge", "depth_merge_backward"}
LAYOUTS = [{"mesh.tensor": 2}, {"mesh.stage": 2, "model.blocks": 6}]
REAL_SHAPE = {"model": {"width": 256, "dtype": "bfloat16"}, "train.batch": 8, "data.context": 64}


@pytest.fixture
def short_groups(monkeypatch):
    """So that the TPU's kernels run phase 1 in that model too."""
    monkeypatch.setattr(loop, "_TPU_GROUP_BLOCKS", 1)


def sized(blocks, *layers):
    return make_config(KERNEL_MODEL, {"train.batch": 4, "data.context": 2, "model.blocks": blocks}, *layers)


@functools.cache
def by_the_direct_loop(blocks, block_size=3):
    """Returns random weights and a batch, and the direct loop's loss and gradient there."""
    config = sized(blocks, {"residual.sublayers_per_block": block_size, "model.depth_backend": "direct"})
    program = make_program(config)
    weights = random_weights(program.model, np.float32)
    weights["residual.queries"] *= 0.2  # Scores of about 1, at this width.
    batch = random_batch(config)
    loss, gradient, _ = loss_and_gradient(program, weights, batch)
    return weights, batch, loss, gradient


@pytest.mark.slow
def test_the_tpus_longer_groups_give_the_direct_loops_gradient():
    assert loop.group_size(14, 2, "pallas_tpu") == 6 > loop.group_size(14, 2, "xla")
    weights, batch, _, expected = by_the_direct_loop(blocks=7, block_size=2)
    kernels = make_program(sized(7, {"residual.sublayers_per_block": 2, "model.depth_backend": "pallas_tpu"}))
    _, gradient, _ = loss_and_gradient(kernels, weights, batch)
    assert_trees_close(gradient, expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "layout"),
    [
        ("pallas_tpu", {"mesh.tensor": 2}),
        ("pallas_tpu", {"mesh.stage": 2, "model.remat": True}),
        ("pallas_gpu", {"mesh.fsdp": 2}),
        ("xla", {"mesh.tensor": 2, "mesh.fsdp": 2}),
    ],
)
def test_kernels_work_under_sharding_and_in_the_pipeline(backend, layout, short_groups):
    # With fewer blocks, neither of two stages would run phase 1.
    blocks = 6 if "mesh.stage" in layout else 3
    weights, batch, expected_loss, expected_gradient = by_the_direct_loop(blocks)
    split = make_program(sized(blocks, layout, {"model.depth_backend": backend}), devices=4)
    loss, gradient, _ = loss_and_gradient(split, weights, batch)
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    assert_trees_close(gradient, expected_gradient, 1e-4)


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("libtpu") is None, reason="needs the tpu extra")
@pytest.mark.parametrize(("target", "layout"), list(zip(["v4-8", "v5e-4"], LAYOUTS, strict=True)))
def test_the_tpu_kernels_are_the_default_there_and_compile(target, layout, short_groups):
    config = make_config(KERNEL_MODEL, REAL_SHAPE, layout)
    program = Program(config, 19, make_mesh(mesh_shape(config, 4), slice_devices(target)))
    calls = [
        line for line in program.compile(program.lower_train_step()).as_text().splitlines() if "tpu_custom_call" in line
    ]
    assert {name for line in calls for name in re.findall(r"%(depth_[a-z_]+)[.\d]* = ", line)} == KERNELS


@pytest.mark.slow
def test_the_gpu_kernel_passes_its_own_trial_at_a_width_that_is_no_power_of_two():
    assert dispatch.pair("pallas_gpu", 40, BlockSettings()).error() < 1e-4
