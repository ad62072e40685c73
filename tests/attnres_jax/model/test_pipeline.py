import functools
import math
import re

import jax
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from attnres_jax.model.schedule import Schedule
from attnres_jax.residuals.registry import BUILT_IN
from tests.support.helpers import (
    KIMI,
    assert_trees_close,
    loss_and_gradient,
    make_config,
    make_program,
    random_batch,
    random_weights,
)

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
# Transformer blocks, S, ranks, virtual stages; tensors per tick without the cache, and with it.
TRAFFIC = [(16, 4, 4, 1, 7, 7), (16, 4, 4, 2, 8, 4), (16, 4, 4, 4, 9, 3), (13, 3, 4, 2, 9, 5)]


def schedule_of(blocks, size, ranks, virtual, cache, rounds=1):
    return Schedule(2 * blocks, tuple(range(0, 2 * blocks, size)), ranks, virtual, rounds * ranks, cache)


@given(st.integers(2, 20), st.integers(1, 7), st.integers(2, 4), st.integers(1, 4), st.booleans(), st.integers(1, 3))
def test_every_chunk_gets_its_own_microbatchs_whole_history(blocks, size, ranks, virtual, cache, rounds):
    assume(ranks * virtual <= blocks)
    schedule, done = schedule_of(blocks, size, ranks, virtual, cache, rounds), []
    assert [site for sites in schedule.sites for site in sites] == list(range(2 * blocks))
    inbox, kept = {}, {}
    for tick in range(schedule.ticks):
        outbox = {}
        for rank in range(ranks):
            is_active, chunk, microbatch, slot = schedule.place(tick, rank)
            if not is_active:
                continue
            history = [(microbatch, site) for site in schedule.sealed_at if site < schedule.sites[chunk].stop]
            if chunk:
                cached = kept.get((rank, slot), [])[: schedule.window_start(chunk - 1)]
                assert inbox[rank][0] == (microbatch, chunk - 1)
                assert cached + inbox[rank][1] == [entry for entry in history if entry[1] < schedule.sites[chunk].start]
            outbox[(rank + 1) % ranks] = (
                (microbatch, chunk),
                history[schedule.window_start(chunk) :][: schedule.window],
            )
            kept[rank, slot] = history[: schedule.cached]
            done.append((microbatch, chunk))
        inbox = outbox
    assert sorted(done) == [(m, c) for m in range(schedule.microbatches) for c in range(schedule.chunks)]


@pytest.mark.parametrize(("blocks", "size", "ranks", "virtual", "uncached", "cached"), TRAFFIC)
def test_the_cache_shrinks_the_window(blocks, size, ranks, virtual, uncached, cached):
    assert [1 + schedule_of(blocks, size, ranks, virtual, cache).window for cache in (False, True)] == [
        uncached,
        cached,
    ]


def check(model, mesh, pipeline):
    model = {"train.batch": 16, **model}
    plain, piped = (
        make_program(make_config(model)),
        make_program(make_config(model, {"mesh": mesh, "pipeline": pipeline}), 8),
    )
    weights, batch = random_weights(plain.model, np.float32), random_batch(plain.config)
    (loss, gradient, stats), expected = (loss_and_gradient(one, weights, batch) for one in (piped, plain))
    assert loss == pytest.approx(expected[0], abs=1e-5)
    assert_trees_close(gradient, expected[1], 1e-4)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4), stats, expected[2])


@pytest.mark.parametrize("cache", [True, slow(False)])
def test_uneven_interleaved_stages_give_every_gradient_of_one_device(cache):
    model = {"variant": "block", "model.blocks": 5, "residual.sublayers_per_block": 3}
    check(model, {"stage": 2, "fsdp": 2}, {"virtual_stages": 2, "microbatches": 4, "cache": cache})


@pytest.mark.slow
def test_four_ranks_with_remat_and_accumulation():
    model = {"variant": "block", "model.blocks": 9, "model.remat": True, "train.batch": 32, "train.accumulate": 2}
    check(model, {"stage": 4}, {"virtual_stages": 2, "microbatches": 8})


@pytest.mark.slow
@pytest.mark.parametrize("variant", [name for name in BUILT_IN if name != "block"])
def test_every_scheme_runs_in_the_pipeline(variant):
    has_history = variant in ("full", "denseformer")
    model = {"variant": variant, "model.blocks": 4 if has_history else 2}
    check(model, {"stage": 2}, {"virtual_stages": 2 if has_history else 1, "microbatches": 4})


@pytest.mark.slow
def test_kimi_linear_runs_in_the_pipeline():
    check({"variant": "block", "model.blocks": 2, **KIMI}, {"stage": 2, "fsdp": 2}, {"microbatches": 4})


@pytest.mark.slow
@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize(("blocks", "size", "ranks", "virtual", "uncached", "cached"), TRAFFIC)
def test_the_compiled_permutes_have_those_sizes(blocks, size, ranks, virtual, uncached, cached, cache, monkeypatch):
    # Traffic does not depend on what the sublayers compute, and plain MLPs compile much faster.
    monkeypatch.setattr("attnres_jax.layers.attention.Attention.__call__", lambda self, x: (self.query(x), {}))
    monkeypatch.setattr("attnres_jax.layers.mlp.SwiGLU.__call__", lambda self, x: (jax.numpy.sin(x), {}))
    settings = {"variant": "block", "model.blocks": blocks, "residual.sublayers_per_block": size, "train.batch": 4}
    config = make_config(settings, {"mesh.stage": ranks, "pipeline": {"virtual_stages": virtual, "cache": cache}})
    program = make_program(config, ranks)
    with jax.set_mesh(program.mesh):
        lowered = jax.jit(program.loss_and_gradient).lower(program.abstract_state.weights, random_batch(config))
    sent = {"forward": 0, "backward": 0}
    for line in lowered.compile().as_text().splitlines():
        if (match := re.search(r"= (.*) collective-permute(-start)?\(", line)) and "/ppermute" in line:
            numbers = sum(math.prod(map(int, shape.split(","))) for shape in re.findall(r"\[([\d,]+)\]", match[1]))
            sent["backward" if "transpose(" in line else "forward"] += numbers / (6 * 8)
    assert sent == dict.fromkeys(sent, cached if cache else uncached)
