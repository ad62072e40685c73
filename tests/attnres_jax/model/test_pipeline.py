import functools
import math
import re

import jax
import numpy as np
import pytest

from tests.attnres_jax.model.test_pipeline_schedule import TRAFFIC, TRAFFIC_COLUMNS
from tests.support.helpers import (
    KIMI,
    assert_trees_close,
    loss_and_gradient,
    make_config,
    make_program,
    random_batch,
    random_weights,
)
from tests.support.schemes import ONE_OF_EACH_KIND, WITH_HISTORY


def assert_same_as_one_device(model, mesh, pipeline):
    model = {"train.batch": 16, **model}
    plain = make_program(make_config(model))
    piped = make_program(make_config(model, {"mesh": mesh, "pipeline": pipeline}), devices=8)
    weights = random_weights(plain.model, np.float32)
    batch = random_batch(plain.config)

    loss, gradient, stats = loss_and_gradient(piped, weights, batch)

    expected_loss, expected_gradient, expected_stats = loss_and_gradient(plain, weights, batch)
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    assert_trees_close(gradient, expected_gradient, 1e-4)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4), stats, expected_stats)


@pytest.mark.slow
@pytest.mark.parametrize("cache", [True, False])
def test_uneven_interleaved_stages_give_every_gradient_of_one_device(cache):
    model = {"variant": "block", "model.blocks": 5, "residual.sublayers_per_block": 3}
    assert_same_as_one_device(model, {"stage": 2, "fsdp": 2}, {"virtual_stages": 2, "microbatches": 4, "cache": cache})


@pytest.mark.slow
def test_four_ranks_with_remat_and_accumulation(toy_sublayers):
    model = {"variant": "block", "model.blocks": 9, "model.remat": True, "train.batch": 32, "train.accumulate": 2}
    assert_same_as_one_device(model, {"stage": 4}, {"virtual_stages": 2, "microbatches": 8})


@pytest.mark.slow
@pytest.mark.parametrize("variant", [name for name in ONE_OF_EACH_KIND if name != "block"])
def test_every_kind_of_scheme_runs_in_the_pipeline(variant, toy_sublayers):
    virtual_stages = 2 if variant in WITH_HISTORY else 1
    model = {"variant": variant, "model.blocks": 2 * virtual_stages}
    assert_same_as_one_device(model, {"stage": 2}, {"virtual_stages": virtual_stages, "microbatches": 4})


@pytest.mark.slow
def test_kimi_linear_runs_in_the_pipeline():
    # On one device this is a program of test_sharding.py, so the two compile it once.
    model = {"variant": "block", "model.blocks": 2, "train.batch": 8, **KIMI}
    assert_same_as_one_device(model, {"stage": 2, "fsdp": 2}, {"microbatches": 2})


def numbers_sent(compiled_text):
    """Adds up the sizes of the pipeline's permutes in a compiled program, for each direction."""
    sent = {"forward": 0, "backward": 0}
    for line in compiled_text.splitlines():
        permute = re.search(r"= (.*) collective-permute(-start)?\(", line)
        if permute is None or "/ppermute" not in line:
            continue
        direction = "backward" if "transpose(" in line else "forward"
        for shape in re.findall(r"\[([\d,]+)\]", permute[1]):
            sent[direction] += math.prod(int(size) for size in shape.split(","))
    return sent


@pytest.mark.slow
@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize(TRAFFIC_COLUMNS, TRAFFIC)
def test_the_compiled_program_sends_what_the_schedule_says(
    blocks, block_size, ranks, virtual_stages, uncached, cached, cache, toy_sublayers
):
    model = {"variant": "block", "model.blocks": blocks, "residual.sublayers_per_block": block_size, "train.batch": 4}
    config = make_config(model, {"mesh.stage": ranks, "pipeline": {"virtual_stages": virtual_stages, "cache": cache}})
    program = make_program(config, ranks)

    with jax.set_mesh(program.mesh):
        lowered = jax.jit(program.loss_and_gradient).lower(program.abstract_state.weights, random_batch(config))

    tensors = cached if cache else uncached
    numbers = tensors * config.data.context * config.model.width  # A microbatch is one row.
    assert numbers_sent(lowered.compile().as_text()) == {"forward": numbers, "backward": numbers}
