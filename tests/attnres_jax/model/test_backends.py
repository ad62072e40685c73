"""What an accelerator would compute with, as far as a CPU can tell."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from attnres_jax.layers.kernels import experts, flash, softmax_attention
from attnres_jax.model.backends import backends_of
from attnres_jax.nn import kernels
from attnres_jax.parallel.mesh import AXES, mesh_shape
from attnres_jax.residuals.tracing import equations
from attnres_jax.training.program import Program
from tests.support.helpers import (
    KIMI,
    VOCAB,
    assert_trees_close,
    loss_and_gradient,
    make_config,
    make_model,
    make_program,
    random_batch,
    random_weights,
)
from tests.support.marks import slow

LONG = {"data.context": 128, "model.blocks": 2, "variant": "block"}
FAST_KIMI = KIMI | {"model.dtype": "bfloat16", "model.head_dim": 128, "model.kimi": {"experts": 4, "active_experts": 2}}


def dots_of(settings):
    program = make_program(make_config({"model.blocks": 3, "variant": "mhc"}, settings))
    traced = jax.make_jaxpr(program.loss_and_gradient)(program.abstract_state.weights, program.abstract_batch(2))
    return [equation for equation in equations(traced.jaxpr) if equation.primitive.name == "dot_general"]


def is_exact(dot):
    return dot.params["precision"] == (jax.lax.Precision.HIGHEST,) * 2


@pytest.mark.parametrize("backbone", [{}, KIMI], ids=["dense", "kimi"])
def test_no_matmul_of_a_float32_model_is_left_to_round_its_operands(backbone):
    dots = dots_of(backbone)
    assert len(dots) > 50 and all(is_exact(dot) for dot in dots)


def test_in_bfloat16_a_matmul_of_float32_operands_asks_for_more_than_bfloat16():
    dots = dots_of(KIMI | {"model.dtype": "bfloat16", "variant": "prenorm"})
    in_float32 = [dot for dot in dots if all(operand.aval.dtype == jnp.float32 for operand in dot.invars)]
    finer = [(jax.lax.Precision.HIGH,) * 2, (jax.lax.Precision.HIGHEST,) * 2]
    assert len(in_float32) > 10 and all(dot.params["precision"] in finer for dot in in_float32)
    assert not any(is_exact(dot) for dot in dots if all(operand.aval.dtype == jnp.bfloat16 for operand in dot.invars))


def test_the_report_is_of_the_shapes_that_the_model_really_has(monkeypatch):
    seen = set()
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(kernels, "_failure", lambda make_pair, problem: seen.add(problem) or "is wrong")
    for settings in ({"model.dtype": "bfloat16", "model.kv_heads": 1}, KIMI):
        program = make_program(make_config(LONG, settings))
        seen.clear()
        jax.eval_shape(program.loss_and_gradient, program.abstract_state.weights, program.abstract_batch(2))
        traced = set(seen)
        seen.clear()
        names, fallbacks = backends_of(program.model, "tpu")
        assert seen == traced and len(fallbacks) == len(seen) >= 2
        assert (names["attention"], names["depth"]) == ("plain", "direct")


@pytest.mark.parametrize(
    ("platform", "settings", "names", "obstacles"),
    [
        ("tpu", {"mesh.stage": 2}, "splash pallas_tpu", []),
        ("tpu", {"variant": "mhc"} | KIMI, "xla splash ragged direct", []),
        ("tpu", {"data.context": 100}, "plain pallas_tpu", ["no multiple of 128"]),
        ("gpu", FAST_KIMI, "delta_gpu cudnn grouped_gpu pallas_gpu", []),
        ("gpu", KIMI, "xla plain tiled pallas_gpu", ["bfloat16"] * 3),
        ("cpu", KIMI, "xla plain tiled xla", []),
    ],
)
def test_a_platform_says_what_it_takes_and_what_it_does_without(platform, settings, names, obstacles):
    found = backends_of(make_model(make_config(LONG, settings)), platform)
    assert " ".join(found.names.values()) == names
    assert all(obstacle in sentence for obstacle, sentence in zip(obstacles, found.fallbacks, strict=True))


@pytest.mark.parametrize(
    ("backbone", "layout"),
    [
        ({}, {"mesh.stage": 2, "model.blocks": 6}),
        slow({}, {"mesh.tensor": 2}),
        slow(FAST_KIMI, {"mesh.stage": 2, "model.blocks": 6}),
        slow(FAST_KIMI, {"mesh.fsdp": 2, "mesh.expert": 2, "train.accumulate": 2}),
    ],
)
def test_a_step_lowers_for_a_tpu_with_all_its_kernels(backbone, layout):
    shape = {"blocks": 3, "width": 256, "mlp_width": 128, "dtype": "bfloat16", "remat": True}
    settings = {"model": shape, "train.batch": 8, "optimizer.qk_clip": 100, "residual.sublayers_per_block": 2}
    config = make_config(LONG, settings, backbone, layout)
    sizes = tuple(mesh_shape(config, 4).values())
    mesh = AbstractMesh(sizes, AXES, (AxisType.Auto,) * 5, abstract_device=AbstractDevice("TPU v5 lite", 1, "tpu"))
    program = Program(config, VOCAB, mesh)
    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(program.train_step).trace(
            program.abstract_state, program.abstract_batch(8), program.rates(1.0)
        )
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    called = " ".join(re.findall(r'kernel_name = "(\w+)"', text))
    assert all(kernel in called for kernel in ("splash_mha_fwd", "splash_mha_dkv", "depth_merge_backward"))
    assert ("ragged_dot" in text) == bool(backbone)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"mesh.stage": 2}, {"mesh.tensor": 2, "mesh.expert": 2}])
def test_interpreted_kernels_change_no_gradient_or_clipped_logit_on_a_mesh(layout, monkeypatch):
    config = make_config(LONG, KIMI, {"variant": "prenorm", "train.batch": 4, "optimizer.qk_clip": 0.1})
    program = make_program(config)
    weights, batch = random_weights(program.model, np.float32), random_batch(config)
    _, expected, expected_stats = loss_and_gradient(program, weights, batch)

    calls = []
    monkeypatch.setitem(flash.KERNELS, "splash", lambda *inputs: calls.append(1) or flash.splash(*inputs))
    monkeypatch.setattr(softmax_attention, "choose", lambda *_: kernels.Choice("splash"))
    monkeypatch.setattr(experts, "choose", lambda *_: kernels.Choice("grouped_gpu"))
    split = make_program(config.model_copy(update={"mesh": make_config(KIMI, layout).mesh}), devices=4)
    _, gradient, stats = loss_and_gradient(split, weights, batch)

    assert calls
    assert_trees_close(gradient, expected, 1e-4)
    np.testing.assert_allclose(stats[2]["max_logit"], expected_stats[2]["max_logit"], rtol=1e-4)
