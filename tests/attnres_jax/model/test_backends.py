"""What an accelerator would compute with, as far as a CPU can tell."""

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from attnres_jax.layers.kernels import flash
from attnres_jax.model.backends import attention_problem, backends_of
from attnres_jax.residuals.tracing import equations
from tests.support.helpers import KIMI, make_config, make_model, make_program

LONG = {"data.context": 128, "model.blocks": 2, "variant": "block"}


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


def test_in_bfloat16_the_delta_rule_stays_exact_and_the_rest_fast():
    dots = dots_of(KIMI | {"model.dtype": "bfloat16", "variant": "prenorm"})
    in_float32 = [dot for dot in dots if all(operand.aval.dtype == jnp.float32 for operand in dot.invars)]
    assert len(in_float32) > 10 and all(is_exact(dot) for dot in in_float32)
    assert not any(is_exact(dot) for dot in dots if all(operand.aval.dtype == jnp.bfloat16 for operand in dot.invars))


@pytest.fixture
def cudnn_refusing_large_heads(monkeypatch):
    """Like the real one, it can be traced and differentiated for any head, and is refused only by the compiler."""
    unknown_call = Primitive("unknown_call")
    unknown_call.def_abstract_eval(lambda array: array)
    ad.deflinear2(unknown_call, lambda gradient, _: [unknown_call.bind(gradient)])

    def lower(context, array):
        return jax.ffi.ffi_lowering("no_such_cudnn_engine")(context, array)

    mlir.register_lowering(unknown_call, lower)

    def cudnn(query, key, value):
        mixed = value * (query * key).sum(axis=-1, keepdims=True)
        return unknown_call.bind(mixed) if key.shape[-1] > 128 else mixed

    monkeypatch.setattr(flash, "cudnn", cudnn)
    monkeypatch.setattr(flash, "platform", lambda: "gpu")
    flash._refusal_of_cudnn.cache_clear()
    yield
    flash._refusal_of_cudnn.cache_clear()


@pytest.mark.parametrize(("settings", "expected"), [({}, "cudnn"), (KIMI | {"model.head_dim": 128}, "plain")])
def test_a_kernel_that_does_not_compile_is_left_out_and_named(cudnn_refusing_large_heads, settings, expected):
    config = make_config(LONG, settings)
    names, fallbacks = backends_of(config, make_model(config), "gpu")
    assert names["attention"] == expected
    assert ["no_such_cudnn_engine" in sentence for sentence in fallbacks] == ([True] if expected == "plain" else [])

    problem = attention_problem(config)
    keys, values = (jnp.ones((1, 128, 2, size)) for size in (problem.key_size, problem.value_size))
    assert (jax.jit(flash.flash_attention)(keys, keys, values) is None) == (expected == "plain")


def test_the_report_is_of_the_shapes_that_the_model_really_has(monkeypatch):
    seen = set()
    monkeypatch.setattr(
        flash, "choose", lambda platform, problem, in_pipeline: seen.add(problem) or flash.Choice("plain")
    )
    for settings in ({"model.dtype": "bfloat16"}, KIMI):
        program = make_program(make_config(LONG, settings))
        seen.clear()
        jax.eval_shape(program.loss_and_gradient, program.abstract_state.weights, program.abstract_batch(2))
        assert seen == {attention_problem(program.config)}


@pytest.mark.parametrize(
    ("settings", "names", "obstacle"),
    [
        ({}, {"attention": "splash", "depth": "pallas_tpu"}, None),
        ({"variant": "mhc"} | KIMI, {"attention": "splash", "depth": "direct", "experts": "ragged"}, None),
        ({"data.context": 100}, {"attention": "plain", "depth": "pallas_tpu"}, "no multiple of 128"),
        ({"mesh.stage": 2}, {"attention": "plain", "depth": "pallas_tpu"}, "pipeline"),
    ],
)
def test_a_tpu_says_what_it_takes_and_what_it_does_without(settings, names, obstacle):
    config = make_config(LONG, settings)
    found = backends_of(config, make_model(config), "tpu")
    assert found.names == names
    assert [obstacle in sentence for sentence in found.fallbacks] == ([True] if obstacle else [])
