"""The two-phase loop and its back ends, against the oracle and the direct loop."""

import functools
import importlib.util
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

from attnres_jax.base.errors import UserError
from attnres_jax.nn.params import bind
from attnres_jax.parallel.mesh import make_mesh, mesh_shape
from attnres_jax.residuals.evaluation import make_loop, run_depth
from attnres_jax.residuals.two_phase import gpu, loop, operators
from attnres_jax.residuals.two_phase.loop import TwoPhaseLoop
from attnres_jax.training.program import Program
from sweeps.planning.target import slice_devices
from tests.support import oracle
from tests.support.helpers import (
    assert_trees_close,
    attnres,
    in_float64,
    loss_and_gradient,
    make_config,
    make_model,
    make_program,
    random_batch,
    random_weights,
)

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
BACKENDS = ["xla", "pallas_tpu", "pallas_gpu"]
# The least that runs both phases: the second block's three sites share two sources.
KERNEL_MODEL = {"variant": "block", "model": {"blocks": 3, "width": 128}, "residual.sublayers_per_block": 3}


@pytest.fixture
def short_groups(monkeypatch):
    """So that the TPU's kernels run phase 1 in that model too."""
    monkeypatch.setattr(loop, "_TPU_GROUP_BLOCKS", 1)


def through_both_phases(backend, given):
    """Two sites share three sources, and the second merges two more. Later sites use the sources again."""
    queries, sources = list(given["queries"]), list(given["sources"])
    (first, second), settled = operators.attend(backend, 0.01, queries, sources[:3])
    merged, fresh = operators.merge(backend, 0.01, (queries[1], given["gain"]), second, sources[3:])
    return jnp.stack([first.mix, merged, *settled, *fresh])


def by_the_formula(given):
    def mix(query, values):
        return (softmax(oracle.rms(values, 0.01) @ query, axis=0)[..., None] * values).sum(0)

    (first, second), sources = given["queries"], given["sources"]
    return np.stack([mix(first, sources[:3]), oracle.rms(mix(second, sources), 0.01) * given["gain"], *sources])


def operands(tokens, width=128, query_scale=0.1):
    random = np.random.default_rng(0)
    queries, sources = query_scale * random.normal(size=(2, width)), random.normal(size=(5, *tokens, width))
    return {
        "queries": queries,
        "gain": random.normal(size=width),
        "sources": sources * random.uniform(0.1, 2, (5, 1, 1, 1)),
    }


def value_and_gradient(backend, given):
    def total(given):
        found = through_both_phases(backend, given)
        return jnp.sin(found.astype(given["gain"].dtype)).sum(), found

    gradient, found = jax.jit(jax.grad(total, has_aux=True))(given)
    return found, gradient


def test_the_backward_pass_is_the_formulas_gradient(x64):
    given = operands((2, 3), width=8)
    found, gradient = value_and_gradient("xla", given)
    np.testing.assert_allclose(found, by_the_formula(given), atol=1e-12, rtol=0)
    oracle.assert_gradient(lambda given: np.sin(by_the_formula(given)).sum(), given, gradient)


@pytest.mark.parametrize(
    ("backend", "tokens", "dtype", "tolerance"),
    [
        ("pallas_tpu", (3, 350), "float32", 1e-5),  # Several tiles to a core, and a last one that is part padding.
        ("pallas_gpu", (2, 5), "float32", 1e-5),
        *((backend, (2, 3), "bfloat16", 2**-5) for backend in BACKENDS),  # A few roundings of 2^-8.
    ],
)
def test_each_back_end_gives_the_formula_and_its_gradient(backend, tokens, dtype, tolerance):
    given = jax.tree.map(np.float32, operands(tokens))
    given["sources"] = given["sources"].astype(jnp.dtype(dtype))
    exact = jax.tree.map(np.float64, given)
    with jax.enable_x64(True):
        expected = jax.device_get(value_and_gradient("xla", exact)[1])
    found, gradient = value_and_gradient(backend, given)
    assert found.dtype == gradient["sources"].dtype == dtype
    assert_trees_close({"rows": np.float64(found)}, {"rows": by_the_formula(exact)}, tolerance)
    assert_trees_close(jax.tree.map(np.float64, gradient), expected, tolerance)


@pytest.mark.parametrize("width", [7, 24, 128])
def test_decoding_gives_the_formula_at_any_width(width):
    given = operands((3, 1), width)
    found = through_both_phases("one_token", jax.tree.map(np.float32, given))
    np.testing.assert_allclose(found, by_the_formula(given), atol=1e-5)


@pytest.mark.parametrize("backend", ["xla", "pallas_tpu", "one_token"])
def test_huge_scores_pick_one_source_and_a_zero_source_does_no_harm(backend):
    given = operands((1, 4), query_scale=1e5)
    given["sources"][1] = 0
    narrow = jax.tree.map(np.float32, given)
    np.testing.assert_allclose(through_both_phases(backend, narrow), by_the_formula(given), atol=1e-4)
    if backend != "one_token":
        assert all(np.isfinite(leaf).all() for leaf in value_and_gradient(backend, narrow)[1].values())


@settings(max_examples=8)
@given(blocks=st.integers(2, 9), size=st.integers(1, 7), data=st.data())
def test_two_phases_equal_the_direct_loop_wherever_a_pipeline_cuts_it(blocks, size, data):
    model = make_model(make_config({"variant": "block", "model.blocks": blocks, "residual.sublayers_per_block": size}))
    cut, x = data.draw(st.integers(1, 2 * blocks - 1)), np.random.default_rng(0).normal(size=(1, 2, 8))

    def branch(index, x):
        return jnp.sin(x + index), {}

    with jax.enable_x64(True):
        scheme = bind(model.residual, random_weights(model.residual))
        first, second = (TwoPhaseLoop(scheme, branch, False, "one_token") for _ in range(2))
        carry, _ = first.run(range(cut), x)
        for site, sealed in zip(range(0, cut, size), first.sealed, strict=True):
            second.seal(site, sealed)
        found, stats = second.finish(range(cut, 2 * blocks), carry)
        np.testing.assert_allclose(found, run_depth(scheme, branch, x)[0], atol=1e-11)
    assert len(stats) == 2 * blocks - cut


@pytest.mark.parametrize(("size", "remat"), [(1, True), slow(1, False), slow(3, True), (4, False)])
def test_a_deep_model_has_the_oracles_gradient(size, remat, x64):
    layer = {"variant": "block", "model": {"blocks": 6, "remat": remat}, "residual.sublayers_per_block": size}
    config = in_float64(make_config(layer))
    program, batch = make_program(config), random_batch(config)
    weights = random_weights(program.model)
    loss, gradient, _ = jax.jit(program.loss_and_gradient)(weights, batch)
    np.testing.assert_allclose(loss, oracle.loss(weights, batch, config), rtol=1e-12)
    oracle.assert_gradient(functools.partial(oracle.loss, batch=batch, config=config), weights, gradient)


@pytest.mark.slow
def test_the_tpus_longer_groups_give_the_direct_loops_gradient():
    deep = KERNEL_MODEL, {"model.blocks": 7, "residual.sublayers_per_block": 2, "data.context": 2}
    direct, kernels = (
        make_program(make_config(*deep, {"model.depth_backend": one})) for one in ("direct", "pallas_tpu")
    )
    assert loop.group_size(14, 2, "pallas_tpu") == 6 > loop.group_size(14, 2, "xla")
    weights, batch = random_weights(direct.model, np.float32), random_batch(direct.config)
    weights["residual.queries"] *= 0.2  # Scores of about 1, at this width.
    assert_trees_close(*(loss_and_gradient(one, weights, batch)[1] for one in (kernels, direct)), 1e-4)


def test_remat_recomputes_no_sublayer_twice():
    def matmuls(backend):
        program = make_program(make_config(KERNEL_MODEL, {"model": {"remat": True, "depth_backend": backend}}))
        lowered = jax.jit(program.loss_and_gradient).lower(program.abstract_state.weights, random_batch(program.config))
        return len(re.findall(r"stablehlo.dot_general.*x12xf32>$", lowered.as_text(), re.M))  # Of the MLPs' width.

    assert matmuls("xla") == matmuls("direct") > 0


@pytest.mark.parametrize(
    ("backend", "layout"),
    [
        ("pallas_tpu", {"mesh.tensor": 2}),
        slow("pallas_tpu", {"mesh.stage": 2, "model.remat": True}),
        slow("pallas_gpu", {"mesh.tensor": 2}),
        ("xla", {"mesh.tensor": 2, "mesh.fsdp": 2}),
    ],
)
def test_kernels_work_under_sharding_and_in_the_pipeline(backend, layout, monkeypatch, short_groups):
    # JAX's interpreters cannot run where a mesh's variance is checked, and the GPU's not in a pipeline at all.
    monkeypatch.setattr(jax, "shard_map", functools.partial(jax.shard_map, check_vma=False))
    # With fewer blocks, neither of two stages would run phase 1.
    model = KERNEL_MODEL, {"train.batch": 4, "data.context": 2, "model.blocks": 6 if "mesh.stage" in layout else 3}
    direct = make_program(make_config(*model, {"model.depth_backend": "direct"}))
    split = make_program(make_config(*model, layout, {"model.depth_backend": backend}), 4)
    weights, batch = random_weights(direct.model, np.float32), random_batch(direct.config)
    weights["residual.queries"] *= 0.2  # Scores of about 1, at this width.
    (loss, gradient, _), expected = (loss_and_gradient(one, weights, batch) for one in (split, direct))
    assert loss == pytest.approx(expected[0], abs=1e-5)
    assert_trees_close(gradient, expected[1], 1e-4)


KERNELS = {"depth_attend", "depth_attend_backward", "depth_merge", "depth_merge_backward"}
LAYOUTS = [{"mesh.tensor": 2}, {"mesh.stage": 2, "model.blocks": 6}]
REAL_SHAPE = {"model": {"width": 256, "dtype": "bfloat16"}, "train.batch": 8, "data.context": 64}


@pytest.mark.parametrize("layout", [LAYOUTS[0], slow(LAYOUTS[1])])
def test_the_gpu_kernels_lower_for_cuda(layout, monkeypatch, request):
    monkeypatch.setattr(gpu, "platform", lambda: "cuda")
    request.addfinalizer(jax.clear_caches)  # No later test may find these traces.
    program = make_program(make_config(KERNEL_MODEL, REAL_SHAPE, layout, {"model.depth_backend": "pallas_gpu"}), 4)
    with jax.set_mesh(program.mesh):
        traced = jax.jit(program.loss_and_gradient).trace(program.abstract_state.weights, program.abstract_batch(8))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    calls = "".join(line for line in text.splitlines() if "custom_call @mosaic_gpu" in line)
    assert set(re.findall(r"depth_(?:attend|merge)(?:_backward)?", calls)) == KERNELS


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


@pytest.mark.parametrize(
    ("residual", "is_two_phase"),
    [({"scheme": "full"}, True), ({"scheme": "block"}, True), ({"scheme": "full", "window": 2}, False), ({}, False)],
)
def test_only_plain_attnres_takes_two_phases(residual, is_two_phase):
    scheme = make_model(make_config({"residual": residual})).residual
    scheme = bind(scheme, random_weights(scheme))
    assert isinstance(make_loop(scheme, None, False, "auto"), TwoPhaseLoop) == is_two_phase
    assert not isinstance(make_loop(scheme, None, False, "direct"), TwoPhaseLoop)


def test_training_refuses_a_kernel_for_another_platform(tmp_path):
    done = attnres("train", "tiny", "--out", tmp_path, "--set=model.depth_backend=pallas_tpu", expect=2)
    assert "does not run on this machine's CPU" in done.stderr


def test_the_gpu_kernel_refuses_a_width_that_its_threads_cannot_share():
    with pytest.raises(UserError, match="multiple of 128"):
        make_config({"model.depth_backend": "pallas_gpu"})
